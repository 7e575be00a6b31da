# libggml-longfold.so, for the llama.cpp checkout in LLAMA_CPP. It takes only headers from there and from Highway.
cmake_minimum_required(VERSION 3.25)
project(ggml-longfold LANGUAGES CXX)

set(LLAMA_CPP "" CACHE PATH "The checkout from which llama.cpp was built")
set(LONGFOLD_MARCH native CACHE STRING "What to pass to -march")
if(NOT EXISTS "${LLAMA_CPP}/ggml/src/ggml-backend-impl.h")
  message(FATAL_ERROR "LLAMA_CPP must name a checkout of llama.cpp, and '${LLAMA_CPP}' has no ggml/src/ggml-backend-impl.h.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
set(LONGFOLD_DOWNLOAD_DIR "${root}/build/downloads" CACHE PATH "Where fetched dependencies are kept")
set(longfold_needs_only_highway ON)
include("${root}/cmake/dependencies.cmake")

# What the library compares with the ggml that loads it.
file(STRINGS "${LLAMA_CPP}/ggml/CMakeLists.txt" version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) [0-9]+\\)")
list(TRANSFORM version REPLACE "[^0-9]" "")
list(JOIN version . version)
if(EXISTS "${LLAMA_CPP}/.git")
  execute_process(COMMAND git -C "${LLAMA_CPP}" rev-parse HEAD
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
set_source_files_properties(src/abi.cc PROPERTIES
  COMPILE_DEFINITIONS "LONGFOLD_GGML_VERSION=\"${version}\";LONGFOLD_GGML_COMMIT=\"${commit}\"")

# Attention over dense runs, and what it calls. The linker drops the rest of these files.
set(kernels backends/cpu/attention/attend_dense backends/cpu/attention/attend_plan backends/cpu/attention/merge
            common/text ops/backend ops/host_backend ops/mapped_buffer ops/strided ops/tensor)
list(TRANSFORM kernels REPLACE ".+" "${root}/src/\\0.cc")
add_library(ggml-longfold MODULE src/abi.cc src/attention.cc src/backend.cc src/graph.cc ${kernels})
target_include_directories(ggml-longfold PRIVATE "${root}/include" "${root}/src")
target_include_directories(ggml-longfold SYSTEM PRIVATE "${LLAMA_CPP}/ggml/include" "${LLAMA_CPP}/ggml/src"
                           "$<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>")
# The kernels use no AES, which x86-64-v3 and v4 do not promise. Highway would give those levels SSE2 for want of it.
target_compile_definitions(ggml-longfold PRIVATE HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES
                           "HWY_DISABLED_TARGETS=(${unused_simd})")
target_compile_options(ggml-longfold PRIVATE -march=${LONGFOLD_MARCH} -ffunction-sections -fdata-sections
                       -Wall -Wextra -Wshadow -Wno-unknown-pragmas)
# ggml's own functions stay undefined, so that they are those of the program that loads the library. That program keeps
# pointers into it, so it is never unloaded.
target_link_options(ggml-longfold PRIVATE LINKER:--gc-sections LINKER:-z,nodelete
                    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map")
