# What `./dev arm` builds: Longfold and its C++ tests, inside a project that supplies their dependencies for aarch64.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_BUILD_TYPE Release)
project(longfold_aarch64 LANGUAGES CXX)

# The vector code is all in the headers, which are the pinned release's. The library only detects the CPU, and numbers
# the instruction sets as they do.
add_library(hwy::hwy SHARED IMPORTED)
set_target_properties(hwy::hwy PROPERTIES
  IMPORTED_LOCATION "${DOWNLOADS}/highway-aarch64/lib/libhwy.so.1"
  INTERFACE_INCLUDE_DIRECTORIES "${DOWNLOADS}/highway/include"
  INTERFACE_LINK_LIBRARIES "${DOWNLOADS}/highway-aarch64/lib/libgcc_s.so.1")

add_library(wgpu::native SHARED IMPORTED)
set_target_properties(wgpu::native PROPERTIES
  IMPORTED_LOCATION "${DOWNLOADS}/wgpu-native-aarch64/lib/libwgpu_native.so"
  IMPORTED_NO_SONAME TRUE
  INTERFACE_INCLUDE_DIRECTORIES "${DOWNLOADS}/wgpu-native-aarch64/include")

set(BUILD_GMOCK OFF CACHE BOOL "")
add_subdirectory("${GOOGLETEST_SOURCES}" googletest EXCLUDE_FROM_ALL)

set(LONGFOLD_BUILD_TESTS ON)
set(LONGFOLD_CUDA OFF)
add_subdirectory(../.. longfold)
