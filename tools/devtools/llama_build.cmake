# Included after llama.cpp's project(), for `./dev llama`. It shortens the build without touching the source: ggml and
# the files that run for each token keep their optimisation, and the rest gets none.
function(longfold_shorten_build)
  foreach(target llama llama-common mtmd cpp-httplib server-context llama-server-impl llama-bench-impl
                 test-backend-ops)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
  file(GLOB core src/llama-*.cpp)
  set_source_files_properties(${core} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF)
  foreach(file llama-batch llama-context llama-graph llama-kv-cache)
    set_source_files_properties(src/${file}.cpp TARGET_DIRECTORY llama
                                PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
  endforeach()
  foreach(target llama llama-common mtmd)
    target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <cmath> <filesystem> <fstream> <functional> <map>
                              <memory> <mutex> <random> <regex> <set> <sstream> <thread> <unordered_map> <vector>)
  endforeach()
  set_target_properties(server-context llama-server-impl PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # The chat parsers all instantiate the same templates. One of them shares a name with another file.
  file(GLOB parsers common/parsers/*.cpp)
  list(FILTER parsers EXCLUDE REGEX gemma4)
  set_source_files_properties(${parsers} TARGET_DIRECTORY llama-common PROPERTIES UNITY_GROUP parsers)
  set_target_properties(llama-common PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  add_custom_target(longfold-needs)
  add_dependencies(longfold-needs ggml-cpu llama-bench llama-perplexity llama-server test-backend-ops)
endfunction()
cmake_language(DEFER CALL longfold_shorten_build)
