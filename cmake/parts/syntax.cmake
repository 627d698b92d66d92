# tree-sitter and its grammars for Python and C++, from their makers' source packages, pinned in cmake/parsers.txt.
set(GRADBLAME_PARSERS ${PROJECT_SOURCE_DIR}/build-parsers CACHE PATH "Holds those packages, or is where pip puts them")
set(pins ${PROJECT_SOURCE_DIR}/cmake/parsers.txt)
set(unpacked ${PROJECT_BINARY_DIR}/parsers)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pins})

# A Python that builds a wheel may have no pip, and hides the packages of any other.
function(download_parsers)
  find_package(Python3 REQUIRED)
  set(plain ${CMAKE_COMMAND} -E env --unset=PYTHONPATH)
  execute_process(COMMAND ${plain} ${Python3_EXECUTABLE} -m venv ${unpacked}/pip COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND ${plain} ${unpacked}/pip/bin/python -m pip download --quiet --disable-pip-version-check
                          --no-deps --requirement ${pins} --dest ${GRADBLAME_PARSERS} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(STRINGS ${pins} pinned REGEX "^tree")
foreach(pin IN LISTS pinned)
  string(REGEX MATCH "^([a-z_-]+)==([0-9.]+) --hash=sha256:([0-9a-f]+)" pin "${pin}")
  set(name ${CMAKE_MATCH_1})
  set(release ${CMAKE_MATCH_1}-${CMAKE_MATCH_2})
  set(wanted ${CMAKE_MATCH_3})
  set(${name}_folder ${unpacked}/${release})
  if(NOT EXISTS ${unpacked}/${release}/LICENSE)
    if(NOT EXISTS ${GRADBLAME_PARSERS}/${release}.tar.gz)
      download_parsers()
    endif()
    file(SHA256 ${GRADBLAME_PARSERS}/${release}.tar.gz found)
    if(NOT found STREQUAL wanted)
      message(FATAL_ERROR "${GRADBLAME_PARSERS}/${release}.tar.gz is not the file that ${pins} names: delete it")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${GRADBLAME_PARSERS}/${release}.tar.gz DESTINATION ${unpacked})
  endif()
  install(FILES ${unpacked}/${release}/LICENSE DESTINATION ${GRADBLAME_HOME}/licenses/${release})
  list(APPEND GRADBLAME_PARSER_RELEASES ${release})
endforeach()

# The grammars' packages lack the three headers that they share with the core.
set(core ${tree-sitter_folder}/tree_sitter/core/lib)
file(COPY ${core}/src/parser.h ${core}/src/array.h ${core}/src/alloc.h DESTINATION ${unpacked}/include/tree_sitter)

enable_language(C)
add_library(parsers STATIC ${core}/src/lib.c
            ${tree_sitter_python_folder}/src/parser.c ${tree_sitter_python_folder}/src/scanner.c
            ${tree_sitter_cpp_folder}/src/parser.c ${tree_sitter_cpp_folder}/src/scanner.c)
target_include_directories(parsers PRIVATE ${core}/src ${unpacked}/include)
target_include_directories(parsers SYSTEM PUBLIC ${core}/include)
set_target_properties(parsers PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF COMPILE_OPTIONS "-w;-O2"
                      C_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
target_link_libraries(gradblame_analyzer PUBLIC parsers)
