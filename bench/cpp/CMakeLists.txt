cmake_minimum_required(VERSION 3.22)
project(gradblame_bench LANGUAGES CXX)

find_package(Torch REQUIRED)
find_package(gradblame REQUIRED)
# A CUDA wheel's NCCL may be newer than the toolkit's.
target_link_options(torch INTERFACE "LINKER:-rpath-link,${TORCH_INSTALL_PREFIX}/../nvidia/nccl/lib")

add_executable(step_time step_time.cpp)
target_link_libraries(step_time PRIVATE ${TORCH_LIBRARIES} gradblame::runtime)
