file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(longfold_browser_tests EXCLUDE_FROM_ALL ${sources})
target_compile_options(longfold_browser_tests PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(longfold_browser_tests PRIVATE
  ../cpp "${PROJECT_SOURCE_DIR}/src")
target_include_directories(longfold_browser_tests SYSTEM PRIVATE
  "$<TARGET_PROPERTY:wgpu::native,INTERFACE_INCLUDE_DIRECTORIES>")
target_compile_definitions(longfold_browser_tests PRIVATE
  "LONGFOLD_WGSL_FOLDER=\"${PROJECT_SOURCE_DIR}/src/backends/webgpu/wgsl\"")

# The library with all that it links but wgpu-native. A WebGPU function that this folder does not forward is then a link
# error, where wgpu-native's own would crash on our objects.
get_target_property(libraries longfold LINK_LIBRARIES)
list(REMOVE_ITEM libraries wgpu::native)
target_link_libraries(longfold_browser_tests PRIVATE
  longfold_test_support "$<TARGET_FILE:longfold>" ${libraries} GTest::gtest_main)
add_dependencies(longfold_browser_tests longfold)
