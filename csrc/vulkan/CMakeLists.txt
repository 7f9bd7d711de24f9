# The Vulkan backend, if the headers and glslc are at hand. Nothing links to the loader.
if(MOE_VULKAN STREQUAL REQUIRED)
  set(shortfall FATAL_ERROR)
else()
  set(shortfall STATUS)
endif()
if(MOE_VULKAN)
  find_path(MOE_VULKAN_INCLUDE vulkan/vulkan_core.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include)
  find_program(MOE_GLSLC glslc HINTS ENV VULKAN_SDK PATH_SUFFIXES bin)
endif()
if(NOT MOE_VULKAN OR NOT MOE_VULKAN_INCLUDE OR NOT MOE_GLSLC)
  message(${shortfall} "The build has no Vulkan, which needs its headers and glslc")
  target_sources(moe_core PRIVATE absent.cpp)
  # So that the rest of the core compiles as it does with Vulkan, and a compiler's cache has it.
  set_property(SOURCE absent.cpp TARGET_DIRECTORY moe_core PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
  return()
endif()

set(compile ${MOE_GLSLC} --target-env=vulkan1.2 -O -mfmt=c)
execute_process(COMMAND ${compile} ${CMAKE_CURRENT_SOURCE_DIR}/shaders/integer_few.comp -o -
  RESULT_VARIABLE lacks_integer_dots OUTPUT_QUIET ERROR_QUIET)
if(lacks_integer_dots)
  message(${shortfall} "The build has no integer dot products, which need a newer glslc")
endif()

# shader_codes.inc has an array for each shader. One that this glslc cannot compile is empty.
file(GLOB shaders CONFIGURE_DEPENDS shaders/*.comp)
file(GLOB shared_sources CONFIGURE_DEPENDS shaders/*.glsl shaders/*.h)
foreach(source ${shaders})
  get_filename_component(shader ${source} NAME_WE)
  if(lacks_integer_dots AND shader MATCHES "^integer_")
    string(APPEND codes "constexpr std::span<const Word> ${shader};\n")
    continue()
  endif()
  add_custom_command(OUTPUT ${shader}.inc
    COMMAND ${compile} ${source} -o ${shader}.inc
    DEPENDS ${source} ${shared_sources}
    VERBATIM)
  list(APPEND compiled_shaders ${shader}.inc)
  string(APPEND codes "constexpr Word ${shader}[] =\n#include \"${shader}.inc\"\n;\n")
endforeach()
file(CONFIGURE OUTPUT shader_codes.inc CONTENT "${codes}")
add_custom_target(moe_shaders DEPENDS ${compiled_shaders})

add_library(moe_vulkan OBJECT
  api.cpp
  attention_program.cpp
  backend.cpp
  buffer.cpp
  connection_program.cpp
  device.cpp
  device_context.cpp
  expert_tier.cpp
  instance.cpp
  kv_mirror.cpp
  mixer_program.cpp
  mixture_program.cpp
  operations.cpp
  probe.cpp
  program_set.cpp
  recorder.cpp
  recurrence_program.cpp
  shaders.cpp
  slot_layout.cpp
  snapshot_cache.cpp
  stage_program.cpp
  stream.cpp
  timestamps.cpp
  uploader.cpp
  weights.cpp)
add_dependencies(moe_vulkan moe_shaders)
target_link_libraries(moe_vulkan PRIVATE moe_settings)
target_include_directories(moe_vulkan SYSTEM PRIVATE
  ${CMAKE_CURRENT_BINARY_DIR} ${MOE_VULKAN_INCLUDE})
set_target_properties(moe_vulkan PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_sources(moe_core PRIVATE $<TARGET_OBJECTS:moe_vulkan>)
