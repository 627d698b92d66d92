cmake_minimum_required(VERSION 3.22)
project(train LANGUAGES CXX)

find_package(Torch REQUIRED)
find_package(gradblame REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE ${TORCH_LIBRARIES} gradblame::runtime)
