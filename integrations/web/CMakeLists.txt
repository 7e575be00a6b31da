# The library as one ES module that holds its WebAssembly. `./dev web` configures this with Emscripten.
cmake_minimum_required(VERSION 3.25)
project(longfold_web LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# A 64-bit size narrows to size_t here. `Tensor::empty` and a device's memory limit keep every size within 32 bits.
add_compile_options(-fwasm-exceptions -msimd128 -DNDEBUG -Wno-c++11-narrowing)

# Only the headers of these are used: there is one instruction set, and native/webgpu.cc implements webgpu.h.
function(add_headers target folder)
  add_library(${target} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${target} INTERFACE "${LONGFOLD_DOWNLOAD_DIR}/${folder}/include")
endfunction()
add_headers(hwy::hwy highway)
add_headers(wgpu::native wgpu-native)
add_headers(nlohmann_json::nlohmann_json nlohmann-json)
add_headers(xxhash::headers xxhash)
target_compile_definitions(hwy::hwy INTERFACE HWY_HEADER_ONLY)

set(LONGFOLD_CUDA OFF)
set(LONGFOLD_OPENMP OFF)
add_subdirectory(../.. longfold)
get_target_property(sources longfold SOURCES)
list(FILTER sources EXCLUDE REGEX "/wgpu_native\\.cc$|/src/api/(c/|codec|read_probe|self_test)")
set_target_properties(longfold PROPERTIES SOURCES "${sources}" POSITION_INDEPENDENT_CODE OFF)

# Only the CPU's kernels and the formats gain from speed. The rest is a download first.
target_compile_options(longfold PRIVATE -Os)
list(FILTER sources INCLUDE REGEX "/src/(backends/cpu|formats)/|/src/ops/strided")
set_source_files_properties(${sources} TARGET_DIRECTORY longfold PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
# With SIMD, xxHash includes Emscripten's emulation of NEON inside `extern "C"`, where that does not compile.
set_source_files_properties(../../src/cache/file/checksum.cc TARGET_DIRECTORY longfold
                            PROPERTIES COMPILE_OPTIONS -mno-simd128 SKIP_PRECOMPILE_HEADERS ON)

file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
add_executable(module ${sources})
target_include_directories(module PRIVATE ../../src)
target_compile_options(module PRIVATE -Os -Wall -Wextra -Wshadow)
target_link_libraries(module PRIVATE longfold wgpu::native embind)
set_target_properties(module PROPERTIES SUFFIX .mjs)
target_link_options(module PRIVATE
  -O2 -fwasm-exceptions -Wno-version-check --no-entry -sSINGLE_FILE -sENVIRONMENT=web,worker -sDYNAMIC_EXECUTION=0
  -sALLOW_MEMORY_GROWTH -sMAXIMUM_MEMORY=2GB -sSTACK_SIZE=2MB -Wl,--stack-first
  -sEXPORTED_RUNTIME_METHODS=FS,stackSave,stackRestore -sINCOMING_MODULE_JS_API=[])
