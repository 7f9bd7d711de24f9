foreach(name expert_layer formats instruction_sets)
  add_executable(bench_${name} ${name}.cpp)
  target_include_directories(bench_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/native)
  target_link_libraries(bench_${name} PRIVATE moe_core)
endforeach()

# Without the kernels, so that it builds in seconds.
add_executable(bench_bandwidth bandwidth.cpp ${PROJECT_SOURCE_DIR}/csrc/support/thread_pool.cpp)
target_link_libraries(bench_bandwidth PRIVATE moe_platform)
