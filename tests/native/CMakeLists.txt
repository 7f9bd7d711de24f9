add_library(moe_generated OBJECT fuzz_target.cpp host.cpp plan.cpp plan_mixers.cpp tensors.cpp)
target_link_libraries(moe_generated PUBLIC moe_core)

add_executable(moe_tests
  concurrency_test.cpp engine_test.cpp kernels_test.cpp main.cpp malformed_test.cpp
  threads_test.cpp time_shares_test.cpp)
option(MOE_COUNT_ALLOCATIONS "Replace operator new, which ThreadSanitizer does not allow" ON)
if(MOE_COUNT_ALLOCATIONS)
  target_sources(moe_tests PRIVATE allocation_test.cpp)
  target_compile_definitions(moe_tests PRIVATE MOE_COUNT_ALLOCATIONS)
endif()
target_link_libraries(moe_tests PRIVATE moe_generated)
# Only the core need be fast, and these take long to optimise.
target_compile_options(moe_generated PUBLIC -O0)
set_target_properties(moe_generated moe_tests PROPERTIES UNITY_BUILD ON)

if(MOE_FUZZ)
  add_executable(moe_fuzz fuzz_main.cpp)
  target_link_libraries(moe_fuzz PRIVATE moe_generated)
  target_link_options(moe_fuzz PRIVATE -fsanitize=fuzzer)
  # This leaves out the kernels, whose branches would tell the fuzzer nothing.
  target_compile_options(moe_core PRIVATE -fsanitize=fuzzer-no-link)
endif()
