cmake_minimum_required(VERSION 3.22)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(gradblame VERSION ${version} LANGUAGES CXX)

# As a subdirectory of a LibTorch program, only the runtime is built.
if(NOT PROJECT_IS_TOP_LEVEL)
  add_subdirectory(runtime)
  return()
endif()

option(GRADBLAME_TESTS "Build the C++ tests" OFF)
set(GRADBLAME_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of the compile time goes into headers. The price is that names must differ between the files of a target.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile several files as one")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 10 CACHE STRING "How many; 0 for all")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  unset(CMAKE_CXX_COMPILER_LAUNCHER CACHE)
else()
  # So that one build folder can use another's objects.
  list(PREPEND CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}")
endif()
add_compile_options(-Wall -Wextra)
if(GRADBLAME_SANITIZE)
  add_compile_options(-fsanitize=${GRADBLAME_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${GRADBLAME_SANITIZE})
endif()

find_package(fmt REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

function(gradblame_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(gradblame_${folder} OBJECT ${sources})
  target_include_directories(gradblame_${folder} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(gradblame_${folder} PUBLIC ${ARGN})
endfunction()

gradblame_library(trace)
gradblame_library(analyzer gradblame_trace fmt::fmt)
gradblame_library(viz gradblame_analyzer nlohmann_json::nlohmann_json)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(gradblame ${cli_sources})
target_link_libraries(gradblame PRIVATE gradblame_trace gradblame_analyzer gradblame_viz CLI11::CLI11)
target_compile_definitions(gradblame PRIVATE GRADBLAME_VERSION="${PROJECT_VERSION}")

# The build folder gets the layout of the installed package, so build/gradblame/bin/gradblame runs as it is.
set(package ${PROJECT_BINARY_DIR}/gradblame)
set_target_properties(gradblame PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${package}/bin)
file(MAKE_DIRECTORY ${package}/src)
file(GLOB python_entries CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/python/gradblame python/gradblame/*)
list(REMOVE_ITEM python_entries __pycache__)
foreach(entry IN LISTS python_entries)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/gradblame/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
foreach(folder runtime trace)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${package}/src/${folder} SYMBOLIC)
endforeach()

# Where the package is installed, below site-packages or below the prefix.
if(SKBUILD)
  set(GRADBLAME_HOME gradblame)
else()
  set(GRADBLAME_HOME lib/gradblame)
endif()

file(GLOB parts CONFIGURE_DEPENDS cmake/parts/*.cmake)
foreach(part IN LISTS parts)
  include(${part})
endforeach()

include(cmake/install.cmake)

if(GRADBLAME_TESTS)
  enable_testing()
  add_subdirectory(tests/unit)
endif()
