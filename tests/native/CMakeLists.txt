# The programs of tests/e2e/test_native*.py. The tests copy this folder and the samples out of the checkout.
cmake_minimum_required(VERSION 3.22)
project(gradblame_native_tests LANGUAGES CXX)

find_package(Torch REQUIRED)
if(GRADBLAME_CHECKOUT)
  add_subdirectory(${GRADBLAME_CHECKOUT} gradblame)
else()
  find_package(gradblame REQUIRED)
endif()
add_link_options(LINKER:--as-needed)
add_compile_options(${PROGRAM_OPTIONS})
add_subdirectory(samples)

function(test_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE samples)
  target_link_libraries(${name} PRIVATE ${TORCH_LIBRARIES} gradblame::runtime)
  target_precompile_headers(${name} REUSE_FROM detach)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
endfunction()

function(test_program name objects)
  add_executable(${name} $<TARGET_OBJECTS:${objects}>)
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

# The samples name the runtime after torch, and this before it.
test_objects(scenario_objects scenarios.cpp modules.cpp members.cpp training.cpp distributed.cpp two_runs.cpp)
test_program(scenarios scenario_objects gradblame::runtime ${TORCH_LIBRARIES})
test_program(scenarios_unlinked scenario_objects ${TORCH_LIBRARIES})
# Without the runtime, nothing else tells the linker of a wheel's own NCCL.
target_link_options(scenarios_unlinked PRIVATE "LINKER:-rpath-link,${TORCH_INSTALL_PREFIX}/../nvidia/nccl/lib")

find_path(GLOO_INCLUDE_DIR gloo/algorithm.h)
if(GLOO_INCLUDE_DIR)
  test_objects(gloo_objects gloo_by_hand.cpp)
  test_program(gloo_by_hand gloo_objects gradblame::runtime ${TORCH_LIBRARIES})
  set_target_properties(gloo_objects gloo_by_hand PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND AND GRADBLAME_NCCL_INCLUDE_DIR)
  set(nccl_headers ${GRADBLAME_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  test_objects(nccl_objects nccl_by_hand.cpp)
  target_include_directories(nccl_objects SYSTEM PRIVATE ${nccl_headers})

  add_library(nccl_stand_in SHARED nccl_stand_in.cpp)
  target_include_directories(nccl_stand_in SYSTEM PRIVATE ${nccl_headers})
  test_program(nccl_on_stand_in nccl_objects gradblame::runtime nccl_stand_in ${TORCH_LIBRARIES})

  # A CUDA build of torch needs its own NCCL, which may be newer than the toolkit's.
  find_library(NCCL_LIBRARY NAMES libnccl.so.2 nccl PATH_SUFFIXES lib
               HINTS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl ${GRADBLAME_NCCL_INCLUDE_DIR}/.. REQUIRED)
  test_program(nccl_on_gpu nccl_objects gradblame::runtime ${NCCL_LIBRARY} ${TORCH_LIBRARIES})
endif()
