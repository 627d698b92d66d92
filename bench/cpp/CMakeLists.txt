cmake_minimum_required(VERSION 3.22)
project(gradblame_bench LANGUAGES CXX)

find_package(Torch REQUIRED)
find_package(gradblame REQUIRED)

add_executable(step_time step_time.cpp)
target_link_libraries(step_time PRIVATE ${TORCH_LIBRARIES} gradblame::runtime)
