# cmake -S examples -B build -Drowloom_DIR="$(codegen build --formats Q8_0)" && cmake --build build
cmake_minimum_required(VERSION 3.14)
project(matmul C)
find_package(rowloom 1 REQUIRED)
find_package(Threads REQUIRED)
add_executable(matmul matmul.c)
target_link_libraries(matmul rowloom::rowloom Threads::Threads)
