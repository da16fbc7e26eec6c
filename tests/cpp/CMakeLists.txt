# The layers that know nothing of PyTorch, in a program of their own, so that sanitizers can watch them.
find_package(doctest REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(core_tests ${sources})
target_compile_definitions(core_tests PRIVATE CPU_PLUGIN="${plugin_dir}/xla_cpu_pjrt.so")
target_link_libraries(core_tests PRIVATE base hlo pjrt runtime graph doctest::doctest ${CMAKE_DL_LIBS})
