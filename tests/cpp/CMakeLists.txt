file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(longfold_tests ${sources})
target_include_directories(longfold_tests PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(longfold_tests PRIVATE longfold hwy::hwy wgpu::native GTest::gtest GTest::gtest_main)

# One process for each device, so that a shader is compiled once. A device that is missing fails its tests.
add_test(NAME host COMMAND longfold_tests "--gtest_filter=-*/webgpu*")
add_test(NAME webgpu COMMAND longfold_tests "--gtest_filter=*/webgpu*-*/webgpu_portable*")
add_test(NAME webgpu_portable COMMAND longfold_tests "--gtest_filter=*/webgpu_portable*")
