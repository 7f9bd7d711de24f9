cmake_minimum_required(VERSION 3.26)
project(moe_sdk LANGUAGES C CXX)

option(MOE_WARNINGS_AS_ERRORS "Fail the build on any compiler warning" OFF)
set(MOE_VULKAN ON CACHE STRING
  "ON builds as much of the Vulkan backend as the headers and glslc allow. Or OFF, or REQUIRED")
set(MOE_TARGET_PYTHON "" CACHE PATH "In a cross build for Windows, the folder of its python.exe")
set(MOE_EMULATE "" CACHE STRING
  "For tests: build these x86 instruction sets over SIMDe, to run on AVX2")
set(MOE_INSTRUCTION_SETS "" CACHE STRING
  "For tests: build only these kernels, such as scalar;avx2. Empty means all for the processor")
set(MOE_BATCH_SIZE 12 CACHE STRING
  "How many files of the core are compiled together. 0 means all, which takes the least CPU time")
option(MOE_ROLL_LOOPS "For tests: build slower kernels, in much less time" OFF)
option(MOE_FUZZ "For tests: build the fuzzer, which needs Clang" OFF)

if(MSVC)
  message(FATAL_ERROR "moe-sdk needs GCC 11+ or Clang 14+: its kernels use their vector extensions")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_subdirectory(csrc)

if(SKBUILD)
  if(MOE_TARGET_PYTHON)
    find_package(Python REQUIRED COMPONENTS Interpreter)
  else()
    find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
  endif()
  set(glue ${CMAKE_CURRENT_BINARY_DIR}/_moe_sdk_native.c)
  add_custom_command(OUTPUT ${glue}
    COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/build_ffi.py ${glue}
    DEPENDS build_ffi.py csrc/include/moe.h csrc/include/moe_blocks.h csrc/include/moe_devices.h
    VERBATIM)
  if(MOE_TARGET_PYTHON)
    add_library(_moe_sdk_native MODULE ${glue})
    set_target_properties(_moe_sdk_native PROPERTIES PREFIX "" SUFFIX .pyd)
    target_compile_definitions(_moe_sdk_native PRIVATE Py_LIMITED_API=0x030B0000)
    target_include_directories(_moe_sdk_native SYSTEM PRIVATE ${MOE_TARGET_PYTHON}/include)
    target_link_libraries(_moe_sdk_native PRIVATE ${MOE_TARGET_PYTHON}/libs/python3.lib)
  else()
    python_add_library(_moe_sdk_native MODULE ${glue} USE_SABI 3.11 WITH_SOABI)
  endif()
  if(MINGW)  # or Python's headers take it for a 32-bit system
    target_compile_definitions(_moe_sdk_native PRIVATE MS_WIN64)
  endif()
  target_include_directories(_moe_sdk_native PRIVATE csrc/include)
  target_link_libraries(_moe_sdk_native PRIVATE $<LINK_ONLY:moe_core>)
  # Only the init function is exported. Otherwise the standard library's templates would be, and
  # another module's copy of one, perhaps for another CPU, could stand in for the core's.
  if(APPLE)
    target_link_options(_moe_sdk_native PRIVATE LINKER:-exported_symbol,_PyInit__moe_sdk_native)
  else()
    target_link_options(_moe_sdk_native PRIVATE LINKER:--exclude-libs,ALL)
  endif()
  # At the top level, so that a checkout's own moe_sdk/ does not hide it.
  install(TARGETS _moe_sdk_native DESTINATION .)
else()
  # Without Python: the native tests, which can be cross-compiled, and the native benchmarks.
  add_subdirectory(tests/native)
  add_subdirectory(tests/platform)
  add_subdirectory(benchmarks/native)
endif()
