add_executable(moe_tests main.cpp allocation_test.cpp kernels_test.cpp)
target_link_libraries(moe_tests PRIVATE moe_core)
