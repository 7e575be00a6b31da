# Without libFuzzer it is only compiled, so that it keeps up with the library.
if(LONGFOLD_SANITIZE MATCHES fuzzer)
  add_executable(load_fuzzer load_fuzzer.cc)
  target_link_options(load_fuzzer PRIVATE -fsanitize=fuzzer)
else()
  add_library(load_fuzzer OBJECT load_fuzzer.cc)
endif()
target_link_libraries(load_fuzzer PRIVATE longfold)
