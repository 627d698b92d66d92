# Stands in for the TorchConfig.cmake of a CUDA wheel, which fails without the CUDA Toolkit, and links only the wheel's
# CPU libraries. Choose it with -DTorch_DIR=<this folder>.
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS ${CMAKE_PREFIX_PATH} PATH_SUFFIXES lib ../../lib NO_DEFAULT_PATH REQUIRED)
get_filename_component(TORCH_INSTALL_PREFIX "${TORCH_CPU_LIBRARY}/../.." ABSOLUTE)
set(TORCH_LIBRARIES torch)
if(TARGET torch)
  return()
endif()

file(READ "${TORCH_INSTALL_PREFIX}/share/cmake/Torch/TorchConfig.cmake" torch_own_config)
string(REGEX MATCH "-D_GLIBCXX_USE_CXX11_ABI=[01]" TORCH_CXX_FLAGS "${torch_own_config}")

add_library(torch_cpu INTERFACE IMPORTED)
target_link_libraries(torch_cpu INTERFACE "${TORCH_CPU_LIBRARY}" "${TORCH_INSTALL_PREFIX}/lib/libc10.so")
target_compile_definitions(torch_cpu INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)

add_library(torch INTERFACE IMPORTED)
target_link_libraries(torch INTERFACE torch_cpu)
target_include_directories(torch INTERFACE "${TORCH_INSTALL_PREFIX}/include"
                                           "${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include")
target_compile_features(torch INTERFACE cxx_std_20)
target_compile_options(torch INTERFACE ${TORCH_CXX_FLAGS})
