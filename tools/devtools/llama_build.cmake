# Included after llama.cpp's project(), for `./dev llama`. It shortens the build without touching the source. ggml's
# arithmetic keeps its optimisation and the rest gets none. Most of the time then goes to the same templates in file
# after file, so each library is compiled as one unit.

# Files that match `apart` cannot join that unit, since they reuse a name or refuse the others' headers.
function(longfold_compile_as_one target apart)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    cmake_path(GET source FILENAME name)
    string(REGEX MATCH "${apart}" group ${name})
    set_source_files_properties(${source} TARGET_DIRECTORY ${target}
                                PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF UNITY_GROUP "all${group}")
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

# test-backend-ops spends its time on drawing random numbers. The linker takes the first copy of a template that it
# meets, so one optimised file ahead of the program's own is enough.
function(longfold_optimise_random_numbers target)
  set(source "${CMAKE_BINARY_DIR}/random_numbers.cpp")
  file(CONFIGURE OUTPUT "${source}" CONTENT [[
#include <random>
#include <vector>
template class std::vector<float>;
template float std::uniform_real_distribution<float>::operator()(std::default_random_engine&);
template float std::uniform_real_distribution<float>::operator()(std::mt19937&);
]])
  set_source_files_properties("${source}" TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS -O2)
  get_target_property(sources ${target} SOURCES)
  set_target_properties(${target} PROPERTIES SOURCES "${source};${sources}")
endfunction()

function(longfold_shorten_build)
  foreach(target ggml llama llama-common mtmd cpp-httplib vendor-hash server-context llama-server-impl llama-bench-impl
                 test-backend-ops)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
  set_source_files_properties(ggml/src/gguf.cpp ggml/src/ggml-backend-meta.cpp ggml/src/ggml-opt.cpp
                              TARGET_DIRECTORY ggml-base PROPERTIES COMPILE_OPTIONS -O0)
  longfold_optimise_random_numbers(test-backend-ops)
  longfold_compile_as_one(llama "deepseek4|dsv4|modern-bert")
  longfold_compile_as_one(llama-common "gemma4|tts-norm|^json[.]|^value")
  longfold_compile_as_one(mtmd "mtmd-helper")
  set_target_properties(server-context llama-server-impl PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  add_custom_target(longfold-needs)
  add_dependencies(longfold-needs ggml-cpu llama-bench llama-perplexity llama-server test-backend-ops)
endfunction()
cmake_language(DEFER CALL longfold_shorten_build)
