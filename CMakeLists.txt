cmake_minimum_required(VERSION 3.25)
project(longfold VERSION 0.1.0 LANGUAGES CXX)

option(LONGFOLD_BUILD_TESTS "Build the C++ tests" OFF)
option(LONGFOLD_BUILD_BENCHMARKS "Build the native benchmark" OFF)
option(LONGFOLD_BUILD_PYTHON "Build the Python module" ${SKBUILD})
option(LONGFOLD_INSTALL "Build the shared library, and let it be installed" ${PROJECT_IS_TOP_LEVEL})
set(LONGFOLD_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined or thread")
if(NOT DEFINED LONGFOLD_CUDA AND NOT LONGFOLD_SANITIZE AND NOT CMAKE_CROSSCOMPILING)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(has_nvcc ON)
  endif()
endif()
option(LONGFOLD_CUDA "Build the CUDA back end; by default, if nvcc is found" ${has_nvcc})
option(LONGFOLD_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/dependencies.cmake)
include(cmake/precompile.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${LONGFOLD_WERROR}>:-Werror>>")
if(LONGFOLD_SANITIZE)
  add_compile_options(-fsanitize=${LONGFOLD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${LONGFOLD_SANITIZE})
endif()

file(GLOB_RECURSE wgsl_files CONFIGURE_DEPENDS src/backends/webgpu/wgsl/*.wgsl)
add_custom_command(
  OUTPUT wgsl_files.cc
  COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${PROJECT_SOURCE_DIR}/src/backends/webgpu/wgsl" -DOUTPUT=wgsl_files.cc
          -P "${PROJECT_SOURCE_DIR}/cmake/embed_wgsl.cmake"
  DEPENDS ${wgsl_files} cmake/embed_wgsl.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/backends/cuda/*.cc src/backends/cuda/*.cu)
list(FILTER cuda_sources EXCLUDE REGEX "/absent\\.cc$")
list(REMOVE_ITEM sources ${cuda_sources})
add_library(longfold STATIC ${sources} "${PROJECT_BINARY_DIR}/wgsl_files.cc")
add_library(longfold::longfold ALIAS longfold)
longfold_precompile(longfold)
target_compile_features(longfold PUBLIC cxx_std_20)
target_include_directories(longfold PUBLIC include PRIVATE src)
target_link_libraries(longfold PRIVATE hwy::hwy wgpu::native nlohmann_json::nlohmann_json xxhash::headers
                                       OpenMP::OpenMP_CXX)
# The kernels keep arrays of vectors, which scalable vector types cannot form. The x86 sets left out would add compile
# time and no instruction that the kernels use.
set(unused_simd HWY_SVE HWY_SVE2 HWY_SVE_256 HWY_SVE2_128 HWY_RVV
                HWY_SSSE3 HWY_SSE4 HWY_AVX3_ZEN4 HWY_AVX3_SPR HWY_AVX10_2)
list(JOIN unused_simd "|" unused_simd)
target_compile_definitions(longfold PRIVATE "HWY_DISABLED_TARGETS=(${unused_simd})")

# For callers who make WebGPU objects of their own.
add_library(longfold_wgpu INTERFACE)
add_library(longfold::wgpu ALIAS longfold_wgpu)
target_link_libraries(longfold_wgpu INTERFACE "$<BUILD_INTERFACE:wgpu::native>")

if(LONGFOLD_CUDA)
  add_subdirectory(src/backends/cuda)
  target_sources(longfold PRIVATE $<TARGET_OBJECTS:longfold_cuda>)
  target_link_libraries(longfold PRIVATE $<LINK_ONLY:CUDA::cudart_static>)
  set_source_files_properties(src/backends/cuda/absent.cc PROPERTIES HEADER_FILE_ONLY ON)
endif()

if(LONGFOLD_INSTALL)
  include(cmake/install.cmake)
endif()
if(LONGFOLD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/browser)
  add_subdirectory(tests/fuzz)
endif()
if(LONGFOLD_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(LONGFOLD_BUILD_PYTHON)
  add_subdirectory(python/src)
endif()
