# The Vulkan backend, if the headers and glslc are at hand. Nothing links to the loader.
if(MOE_VULKAN)
  find_path(MOE_VULKAN_INCLUDE vulkan/vulkan_core.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include)
  find_program(MOE_GLSLC glslc HINTS ENV VULKAN_SDK PATH_SUFFIXES bin)
endif()
if(NOT MOE_VULKAN OR NOT MOE_VULKAN_INCLUDE OR NOT MOE_GLSLC)
  message(STATUS "Building without Vulkan, which needs its headers and glslc")
  target_sources(moe_core PRIVATE absent.cpp)
  return()
endif()

file(GLOB shared_sources shaders/*.glsl shaders/*.h)
foreach(shader product_few product_many normalise gate combine rotate attend merge)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/shaders/${shader}.comp)
  add_custom_command(OUTPUT ${shader}.inc
    COMMAND ${MOE_GLSLC} --target-env=vulkan1.2 -O -mfmt=c ${source} -o ${shader}.inc
    DEPENDS ${source} ${shared_sources}
    VERBATIM)
  list(APPEND compiled_shaders ${shader}.inc)
endforeach()
add_custom_target(moe_shaders DEPENDS ${compiled_shaders})

add_library(moe_vulkan OBJECT
  api.cpp
  attention_program.cpp
  backend.cpp
  buffer.cpp
  command_buffers.cpp
  device.cpp
  device_context.cpp
  expert_tier.cpp
  instance.cpp
  kv_mirror.cpp
  mixer_program.cpp
  mixture_program.cpp
  operations.cpp
  probe.cpp
  program.cpp
  program_set.cpp
  shaders.cpp
  stream.cpp
  uploader.cpp
  weights.cpp)
add_dependencies(moe_vulkan moe_shaders)
target_link_libraries(moe_vulkan PRIVATE moe_settings)
target_include_directories(moe_vulkan PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(moe_vulkan SYSTEM PRIVATE ${MOE_VULKAN_INCLUDE})
set_target_properties(moe_vulkan PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_sources(moe_core PRIVATE $<TARGET_OBJECTS:moe_vulkan>)
