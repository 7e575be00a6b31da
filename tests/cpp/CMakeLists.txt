file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(longfold_tests ${sources})
target_include_directories(longfold_tests PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(longfold_tests PRIVATE longfold hwy::hwy wgpu::native GTest::gtest GTest::gtest_main)

# Optimising the tests further takes longer than it saves.
target_compile_options(longfold_tests PRIVATE $<$<CONFIG:Release>:-O1>)

# One process for each device, so that a shader is compiled once. A device that is missing fails its tests.
add_test(NAME host COMMAND longfold_tests "--gtest_filter=-*/webgpu*")
add_test(NAME webgpu COMMAND longfold_tests "--gtest_filter=*/webgpu*-*/webgpu_portable*")
add_test(NAME webgpu_portable COMMAND longfold_tests "--gtest_filter=*/webgpu_portable*")

# Lavapipe's subgroups have a thread for each 32 bits of this width: 8, and then 16 for the cases that depend on it.
set_tests_properties(webgpu webgpu_portable PROPERTIES ENVIRONMENT LP_NATIVE_VECTOR_WIDTH=256)
add_test(NAME webgpu_wide_subgroups COMMAND longfold_tests
  "--gtest_filter=AttentionCase.*/webgpu*:StatelessCase.*/webgpu*:Subgroups.*-*/webgpu_portable*")
set_tests_properties(webgpu_wide_subgroups PROPERTIES ENVIRONMENT LP_NATIVE_VECTOR_WIDTH=512 LABELS wide_subgroups)
