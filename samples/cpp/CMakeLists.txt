# Five programs that are broken on purpose. Each is healthy when given --fixed.
cmake_minimum_required(VERSION 3.22)
project(gradblame_samples LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()

if(PROJECT_IS_TOP_LEVEL)
  find_package(Torch REQUIRED)
  find_package(gradblame REQUIRED)
endif()

foreach(sample detach frozen_layer inplace_write lost_micro_batches reducer_branch)
  add_executable(${sample} ${sample}.cpp)
  target_link_libraries(${sample} PRIVATE ${TORCH_LIBRARIES} gradblame::runtime)
  # Only to build faster.
  if(sample STREQUAL detach)
    target_precompile_headers(detach PRIVATE model.h)
  else()
    target_precompile_headers(${sample} REUSE_FROM detach)
  endif()
endforeach()
