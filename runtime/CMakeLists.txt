# gradblame::runtime, the recorder for C++ programs. Built on its own, it gives a library for LD_PRELOAD.
cmake_minimum_required(VERSION 3.22)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(gradblame_runtime LANGUAGES CXX)
endif()

option(GRADBLAME_NCCL "Record direct NCCL calls, if the CUDA Toolkit and NCCL are found" ON)

if(NOT TARGET torch)
  find_package(Torch REQUIRED)
endif()
if(Torch_VERSION AND Torch_VERSION VERSION_LESS 2.6)
  message(FATAL_ERROR "gradblame needs LibTorch 2.6 or later, and this is ${Torch_VERSION}")
endif()
get_filename_component(root "${CMAKE_CURRENT_SOURCE_DIR}/.." ABSOLUTE)

add_library(gradblame_annotations INTERFACE)
add_library(gradblame::annotations ALIAS gradblame_annotations)
target_include_directories(gradblame_annotations SYSTEM INTERFACE native/include)

add_library(gradblame_runtime SHARED)
add_library(gradblame::runtime ALIAS gradblame_runtime)
set_target_properties(gradblame_runtime PROPERTIES
  CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON UNITY_BUILD_MODE GROUP
  # The program's own choices are not meant for this library.
  CXX_CLANG_TIDY "" DEBUG_POSTFIX "" INTERPROCEDURAL_OPTIMIZATION OFF)

# Each unit is compiled as one file, because torch's headers take most of the time.
function(gradblame_unit name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  target_sources(gradblame_runtime PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
endfunction()

gradblame_unit(observers observers/*.cpp values/*.cpp)
gradblame_unit(distributed distributed/*.cpp ledger/*.cpp metrics/*.cpp snapshots/*.cpp)
set(writer audit codec life own_file run_folder segments sink snapshot step_numbers torch_errors writer)
list(TRANSFORM writer REPLACE ".+" "${root}/trace/\\0.cpp")
gradblame_unit(core core/session.cpp core/stacks.cpp core/symbol_patch.cpp ${writer})
gradblame_unit(hooks native/hooks/*.cpp)
gradblame_unit(process native/process/*.cpp)

# Whatever the program's build type: the recorder must be fast, and agree with LibTorch's own release build.
target_compile_options(gradblame_runtime PRIVATE -O2 -g0 -DNDEBUG -fno-access-control -w
                       $<TARGET_PROPERTY:torch,INTERFACE_COMPILE_OPTIONS>)
target_include_directories(gradblame_runtime PRIVATE "${root}" $<TARGET_PROPERTY:torch,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(gradblame_runtime PRIVATE torch_cpu ${CMAKE_DL_LIBS} INTERFACE gradblame_annotations)
# Nothing else is exported, or the library's copies of torch's inline functions would replace the program's.
target_link_options(gradblame_runtime PRIVATE
                    "SHELL:-Xlinker \"--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map\"" LINKER:-z,nodelete)

# The program calls nothing in the library, so --as-needed would drop it. A tail call would hide its caller's line.
target_link_options(gradblame_runtime INTERFACE LINKER:--build-id
                    "SHELL:-Wl,--push-state,--no-as-needed \"$<TARGET_FILE:gradblame_runtime>\" -Wl,--pop-state")
target_compile_options(gradblame_runtime INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fno-optimize-sibling-calls>)

# A CUDA wheel of torch brings NVIDIA's libraries. The linker would otherwise check it against the toolkit's older ones.
file(GLOB wheel_libraries "${TORCH_INSTALL_PREFIX}/../nvidia/*/lib")
foreach(folder IN LISTS wheel_libraries)
  target_link_options(gradblame_runtime INTERFACE "LINKER:-rpath-link,${folder}")
endforeach()

if(GRADBLAME_NCCL)
  find_package(CUDAToolkit QUIET)
  # A wheel of torch brings its own NCCL.
  find_path(GRADBLAME_NCCL_INCLUDE_DIR nccl.h PATH_SUFFIXES include
            HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS} "${TORCH_INSTALL_PREFIX}/../nvidia/nccl")
endif()
if(GRADBLAME_NCCL AND CUDAToolkit_FOUND AND GRADBLAME_NCCL_INCLUDE_DIR)
  message(STATUS "gradblame: direct NCCL calls are recorded (${GRADBLAME_NCCL_INCLUDE_DIR}/nccl.h)")
  gradblame_unit(nccl native/nccl/*.cpp)
  target_compile_definitions(gradblame_runtime PRIVATE GRADBLAME_NCCL)
  target_include_directories(gradblame_runtime SYSTEM PRIVATE ${GRADBLAME_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
else()
  message(STATUS "gradblame: direct NCCL calls are not recorded: that needs the CUDA Toolkit and nccl.h")
endif()
