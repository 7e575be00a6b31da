if(NOT TARGET benchmark::benchmark)
  longfold_find_or_fetch(benchmark 1.8 google-benchmark)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(longfold_bench ${sources})
target_include_directories(longfold_bench PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(longfold_bench PRIVATE longfold benchmark::benchmark)

if(LONGFOLD_BUILD_TESTS)
  add_test(NAME bench COMMAND longfold_bench --device=cpu --tokens=300 --formats=int4 --rotation_mib=1
           "--benchmark_filter=base|batch|appending|prefill|encode|delta" --benchmark_repetitions=2)
endif()
