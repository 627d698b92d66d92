# find_package(gradblame) gives gradblame::runtime. It comes as source, and is built against the program's LibTorch.
get_filename_component(gradblame_RUNTIME_DIR "${CMAKE_CURRENT_LIST_DIR}/../src/runtime" ABSOLUTE)
if(NOT TARGET gradblame::runtime)
  add_subdirectory("${gradblame_RUNTIME_DIR}" "${CMAKE_BINARY_DIR}/gradblame-runtime" EXCLUDE_FROM_ALL)
endif()
