# The native core, as a static library with no dependency on Python.
find_package(Threads REQUIRED)

add_library(moe_settings INTERFACE)
target_include_directories(moe_settings INTERFACE . include)
target_compile_features(moe_settings INTERFACE cxx_std_20)
# Results must be the same bits everywhere, so the compiler may not fuse or reorder arithmetic.
target_compile_options(moe_settings INTERFACE
  -ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra -Wpedantic -Wno-psabi
  $<$<BOOL:${MOE_WARNINGS_AS_ERRORS}>:-Werror>)
# GCC 12 can rewrite a loop's address as null plus an index, and then drops the whole function for
# reading null.
target_compile_options(moe_settings INTERFACE -fno-delete-null-pointer-checks)

add_subdirectory(platform)

add_library(moe_core STATIC
  engine/abi.cpp
  engine/drafting.cpp
  engine/engine.cpp
  engine/events.cpp
  engine/model.cpp
  engine/sampler.cpp
  engine/speeds.cpp
  engine/step.cpp
  experts/arc_policy.cpp
  experts/cache_memory.cpp
  experts/cached_store.cpp
  experts/catalog.cpp
  experts/expert_cache.cpp
  experts/frequency_policy.cpp
  experts/io_probe.cpp
  experts/paging.cpp
  experts/read_queue.cpp
  experts/resident_store.cpp
  kernels/dispatch.cpp
  layers/embeddings/embedding.cpp
  layers/embeddings/ngram_embedding.cpp
  layers/feed_forwards/gated_products.cpp
  layers/feed_forwards/mixture.cpp
  layers/heads/block_head.cpp
  layers/heads/draft_head.cpp
  layers/heads/eagle_head.cpp
  layers/heads/mtp_head.cpp
  layers/mixers/attention.cpp
  layers/mixers/compressed_attention.cpp
  layers/mixers/compressor.cpp
  layers/mixers/delta_net.cpp
  layers/mixers/indexer.cpp
  layers/mixers/latent_attention.cpp
  layers/mixers/listed_attention.cpp
  layers/mixers/mamba2.cpp
  layers/mixers/paged_cache.cpp
  layers/mixers/span_softmax.cpp
  layers/network/network.cpp
  layers/operations/convolution.cpp
  layers/operations/products.cpp
  layers/operations/rope.cpp
  layers/operations/router.cpp
  layers/residual/connection.cpp
  layers/residual/gated_streams.cpp
  layers/residual/sinkhorn_streams.cpp
  layers/residual/stage.cpp
  layers/residual/sublayer.cpp
  state/image.cpp
  state/layout.cpp
  state/page_pool.cpp
  state/sequence.cpp
  support/budget.cpp
  support/thread_pool.cpp
  weights/integers.cpp
  weights/model_file.cpp
  weights/row_table.cpp
  weights/scales.cpp
  weights/tensor_source.cpp
  weights/weight_set.cpp)
target_link_libraries(moe_core PUBLIC moe_platform)
add_subdirectory(vulkan)
# These files spend most of their time in the same headers.
set_target_properties(moe_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${MOE_BATCH_SIZE})

set(codebook_kernels kernels/formats/i_quants.cpp)
set(integer_kernels ${codebook_kernels}
  kernels/formats/k_quants.cpp
  kernels/formats/plain.cpp
  kernels/formats/scaled.cpp
  kernels/formats/tables.cpp
  kernels/q8_attention.cpp)
set(all_kernels ${integer_kernels}
  kernels/attention.cpp
  kernels/float_matmul.cpp
  kernels/recurrences.cpp
  kernels/rows.cpp
  kernels/table.cpp)

# Compiles a list of kernels once more, in the namespace `isa`, with the flags that follow.
function(add_instruction_set isa kernels)
  if(MOE_INSTRUCTION_SETS AND NOT isa IN_LIST MOE_INSTRUCTION_SETS)
    return()
  endif()
  add_library(moe_${isa} OBJECT ${${kernels}})
  target_link_libraries(moe_${isa} PRIVATE moe_settings)
  set(tests ${PROJECT_SOURCE_DIR}/tests/native)
  if(isa IN_LIST MOE_EMULATE)
    set(emulated 1)
    target_compile_options(moe_${isa} PRIVATE ${avx2_flags} -O1 -include${tests}/x86_shim.h)
  else()
    set(emulated 0)
    target_compile_options(moe_${isa} PRIVATE ${ARGN})
  endif()
  if(MOE_ROLL_LOOPS OR emulated)
    target_compile_options(moe_${isa} PRIVATE -include${tests}/rolled_loops.h)
  endif()
  target_compile_definitions(moe_${isa} PRIVATE
    MOE_ISA=${isa} MOE_ISA_HEADER="kernels/isa/${isa}.h")
  target_sources(moe_core PRIVATE $<TARGET_OBJECTS:moe_${isa}>)
  set_property(SOURCE kernels/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS
    MOE_HAS_${isa} MOE_EMULATES_${isa}=${emulated})
endfunction()

add_instruction_set(scalar all_kernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c -mtune=skylake)
  if(WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # There GCC aligns the stack to 16 bytes only, yet spills wider vectors with aligned moves.
    list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
  endif()
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_instruction_set(avx2 all_kernels ${avx2_flags})
  add_instruction_set(avxvnni integer_kernels ${avx2_flags} -mavxvnni)
  add_instruction_set(avx512 all_kernels ${avx512_flags})
  add_instruction_set(avx512vbmi codebook_kernels ${avx512_flags} -mavx512vbmi)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  if(NOT APPLE)  # whose every Arm CPU has the extension
    set(neon_flags -march=armv8.2-a+dotprod)
  endif()
  add_instruction_set(neon all_kernels ${neon_flags})
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_instruction_set(sve2 all_kernels -march=armv8.2-a+dotprod+sve2 -msve-vector-bits=128)
  endif()
endif()

# The scalar kernels are the fallback for every CPU, so no build can leave them out.
foreach(isa scalar ${MOE_INSTRUCTION_SETS})
  if(NOT TARGET moe_${isa})
    message(FATAL_ERROR "MOE_INSTRUCTION_SETS must name scalar, and only sets that "
      "${CMAKE_SYSTEM_PROCESSOR} has. It is ${MOE_INSTRUCTION_SETS}")
  endif()
endforeach()
