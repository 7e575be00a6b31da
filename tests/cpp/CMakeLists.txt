# What the tests share.
add_library(longfold_test_support STATIC arithmetic.cc delta_problem.cc support.cc values.cc)
target_include_directories(longfold_test_support PUBLIC "$<TARGET_PROPERTY:longfold,INTERFACE_INCLUDE_DIRECTORIES>")
target_link_libraries(longfold_test_support PUBLIC GTest::gtest)
target_compile_options(longfold_test_support PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(arithmetic.cc PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-sanitize=all")

# ThreadSanitizer gets one file, and needs no GPU's back end.
if(LONGFOLD_SANITIZE STREQUAL thread)
  add_executable(longfold_tests threads_test.cc)
  target_link_libraries(longfold_tests PRIVATE longfold_test_support longfold GTest::gtest_main)
  target_compile_options(longfold_tests PRIVATE -Og)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cc)
get_target_property(shared_sources longfold_test_support SOURCES)
list(REMOVE_ITEM sources ${shared_sources})
add_executable(longfold_tests ${sources})
# This is never built. It gives clang-tidy and editors a command for each file.
add_library(longfold_tests_apart OBJECT EXCLUDE_FROM_ALL ${sources})
foreach(target longfold_tests longfold_tests_apart)
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${target} PRIVATE longfold_test_support longfold hwy::hwy wgpu::native GTest::gtest_main
                                          $<$<BOOL:${LONGFOLD_CUDA}>:CUDA::toolkit>)
  target_compile_definitions(${target} PRIVATE "HWY_DISABLED_TARGETS=(${unused_simd})")
endforeach()
if(NOT LONGFOLD_CUDA)
  set_source_files_properties(cuda_layout_test.cc cuda_schedule_test.cc PROPERTIES HEADER_FILE_ONLY ON)
endif()

# The files of tests can share a unit, and so GoogleTest's templates, because each has a namespace of its own.
set_target_properties(longfold_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
set_source_files_properties(cuda_layout_test.cc cuda_schedule_test.cc key_gains_test.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
list(FILTER sources EXCLUDE REGEX "_test\\.cc$")
set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Optimising the tests further takes longer than it saves.
target_compile_options(longfold_tests PRIVATE $<$<CONFIG:Release>:-O1>)
if(LONGFOLD_SANITIZE)
  target_compile_options(longfold_tests PRIVATE -Og)
endif()
longfold_precompile(longfold_tests <filesystem> <random> <gtest/gtest.h>)

# The programs of the outside project, so that the sanitizers and clang-tidy see them too.
enable_language(C)
set_source_files_properties(../install/from_c.c PROPERTIES COMPILE_DEFINITIONS "EXPECTED_VERSION=\"${PROJECT_VERSION}\"")
add_executable(from_c ../install/from_c.c)
add_library(from_cpp OBJECT ../install/from_cpp.cc)
target_link_libraries(from_c PRIVATE longfold m)
target_link_libraries(from_cpp PRIVATE longfold)
add_executable(embedded_decode ../../examples/embedded_decode.cc)
target_link_libraries(embedded_decode PRIVATE longfold longfold::wgpu)
add_test(NAME c_api COMMAND from_c cpu saved.safetensors)

# `./dev` builds this itself. clang-tidy needs a command for it.
file(GLOB driver_sources ../../tools/devtools/quick_lavapipe/*.cc)
add_library(quick_lavapipe OBJECT EXCLUDE_FROM_ALL ${driver_sources})
target_compile_definitions(quick_lavapipe PRIVATE STOPS_AT_AVX2=1)

# What LONGFOLD_WEBGPU=OFF links. The stand-in comes first, so the linker takes none of that back end from the library.
add_executable(without_webgpu ../install/from_c.c "${PROJECT_SOURCE_DIR}/src/backends/webgpu/absent.cc")
target_include_directories(without_webgpu PRIVATE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(without_webgpu PRIVATE "$<TARGET_FILE:longfold>" hwy::hwy OpenMP::OpenMP_CXX m
                                             $<$<BOOL:${LONGFOLD_CUDA}>:CUDA::cudart_static>)
add_dependencies(without_webgpu longfold)
add_test(NAME without_webgpu COMMAND without_webgpu cpu saved_without_webgpu.safetensors)

# One process for each device, so that a shader is compiled once. A device that is missing fails its tests.
set(host_cases "-*/webgpu*")
set(webgpu_cases "*/webgpu*-*/webgpu_portable*")
set(portable_cases "*/webgpu_portable*")
if(LONGFOLD_SANITIZE)
  # Sanitizers make float64 loops ten times slower, and see no shader. So they skip the long runs whose host code the other
  # cases reach too, and take the portable path only where it binds and dispatches differently.
  string(APPEND host_cases ":*/reference*:FieldCase.*:LargeSlab.*:*.SparseVectors*:PagedCase.*many_*")
  string(APPEND webgpu_cases ":FieldCase.*:Histories.*:LongLife.*:DeltaLimits.*:Encoder.*:PagedCase.*:Paged.Random*")
  set(portable_cases "CacheLife.*/webgpu_portable:Dispatches.*/webgpu_portable:FullDevice.*/webgpu_portable")
endif()
add_test(NAME host COMMAND longfold_tests "--gtest_filter=${host_cases}")
add_test(NAME webgpu COMMAND longfold_tests "--gtest_filter=${webgpu_cases}")
add_test(NAME webgpu_portable COMMAND longfold_tests "--gtest_filter=${portable_cases}")

# Lavapipe's subgroups have a thread for each 32 bits of this width: 4, and then 16 for the cases that depend on it.
# The portable path uses no subgroup, so it takes the width that is quickest.
set_tests_properties(webgpu PROPERTIES ENVIRONMENT LP_NATIVE_VECTOR_WIDTH=128)
set_tests_properties(webgpu_portable PROPERTIES ENVIRONMENT LP_NATIVE_VECTOR_WIDTH=256)
# Only the reduction over a page's threads depends on it: these cases use it in each tiling and with each kind of codec.
set(wide_cases f16_decode f16_prefill int4_decode int4_prefill group_of_7 f16_arguments dim8_decode basis_decode)
list(TRANSFORM wide_cases PREPEND AttentionCase.*/webgpu_)
list(JOIN wide_cases : wide_cases)
add_test(NAME webgpu_wide_subgroups COMMAND longfold_tests "--gtest_filter=${wide_cases}:Subgroups.*-*/webgpu_portable*")
set_tests_properties(webgpu_wide_subgroups PROPERTIES ENVIRONMENT LP_NATIVE_VECTOR_WIDTH=512 LABELS wide_subgroups)
