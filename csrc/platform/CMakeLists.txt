# Apart from the rest of the core, so that the system's headers and macros reach no other file.
add_library(moe_platform STATIC cores.cpp cpu.cpp file.cpp)
target_link_libraries(moe_platform PUBLIC moe_settings Threads::Threads)
if(WIN32)
  target_sources(moe_platform PRIVATE windows.cpp windows_file.cpp windows_text.cpp)
  target_compile_definitions(moe_platform PRIVATE _WIN32_WINNT=0x0A00 WIN32_LEAN_AND_MEAN)
  target_link_libraries(moe_platform PUBLIC ws2_32)
  # Windows has no copy of the compiler's runtime libraries.
  target_link_options(moe_platform INTERFACE -static)
else()
  target_sources(moe_platform PRIVATE posix.cpp posix_file.cpp)
  target_link_libraries(moe_platform PUBLIC ${CMAKE_DL_LIBS})
endif()
