# Provides hwy::hwy, wgpu::native, nlohmann_json::nlohmann_json, xxhash::headers and, for the tests, GoogleTest.
# Each is the enclosing project's if it has one, else an installed copy where a suitable one is found, and otherwise the
# build that tools/fetch_dependency.py pins.
include_guard(GLOBAL)

if(PROJECT_IS_TOP_LEVEL)
  set(longfold_default_downloads "${PROJECT_SOURCE_DIR}/build/downloads")
else()
  set(longfold_default_downloads "${PROJECT_BINARY_DIR}/downloads")
endif()
set(LONGFOLD_DOWNLOAD_DIR "${longfold_default_downloads}" CACHE PATH "Where fetched dependencies are kept")

function(longfold_fetch name out_prefix)
  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../tools/fetch_dependency.py")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${script}")
  find_package(Python 3.10 QUIET COMPONENTS Interpreter)
  if(NOT Python_Interpreter_FOUND)
    message(FATAL_ERROR "Longfold needs ${name}: install it, or Python 3.10 or newer with which to fetch it.")
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${script}" "${name}" "${LONGFOLD_DOWNLOAD_DIR}"
    OUTPUT_VARIABLE prefix OUTPUT_STRIP_TRAILING_WHITESPACE
    RESULT_VARIABLE status)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "Longfold could not fetch ${name}: install it and add its prefix to CMAKE_PREFIX_PATH.")
  endif()
  set(${out_prefix} "${prefix}" PARENT_SCOPE)
endfunction()

# Hides conda environments from the caller's searches, unless the compiler comes from them. Linking a library of theirs
# would put their libstdc++ and libgomp on our RPATH, and a second OpenMP runtime fights PyTorch's for the cores.
function(longfold_ignore_foreign_toolchains)
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST prefixes)
  cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST program_folders)
  list(TRANSFORM program_folders REPLACE "/s?bin/?$" "")
  foreach(prefix IN LISTS CMAKE_PREFIX_PATH CMAKE_SYSTEM_PREFIX_PATH prefixes program_folders)
    if(EXISTS "${prefix}/conda-meta" AND EXISTS "${prefix}/lib/libstdc++.so.6")
      cmake_path(IS_PREFIX prefix "${CMAKE_CXX_COMPILER}" NORMALIZE holds_compiler)
      if(NOT holds_compiler)
        list(APPEND CMAKE_IGNORE_PREFIX_PATH "${prefix}")
      endif()
    endif()
  endforeach()
  set(CMAKE_IGNORE_PREFIX_PATH "${CMAKE_IGNORE_PREFIX_PATH}" PARENT_SCOPE)
endfunction()

function(longfold_find_or_fetch package version name)
  longfold_ignore_foreign_toolchains()
  find_package(${package} ${version} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    longfold_fetch(${name} prefix)
    find_package(${package} ${version} CONFIG REQUIRED PATHS "${prefix}" NO_DEFAULT_PATH)
  endif()
  message(STATUS "Using ${name} ${${package}_VERSION} from ${${package}_DIR}")
  if(DEFINED prefix)
    # Remembered, the fetched copy would pass for an installed one and outlive its pin.
    unset(${package}_DIR CACHE)
  endif()
endfunction()

# wgpu-native installs no package file and its headers state no version, so release 29 is known by a function it has.
function(longfold_is_wgpu_29 out_result include_dir)
  file(STRINGS "${include_dir}/wgpu.h" declaration REGEX "wgpuDeviceCreateShaderModuleTrusted")
  if(NOT declaration)
    set(${out_result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(longfold_find_or_fetch_wgpu)
  longfold_ignore_foreign_toolchains()
  find_path(wgpu_include_dir wgpu.h PATH_SUFFIXES webgpu VALIDATOR longfold_is_wgpu_29 NO_CACHE)
  if(wgpu_include_dir)
    # Only the library that was installed with these headers is known to match them.
    string(REGEX REPLACE "/include(/webgpu)?/?$" "" prefix "${wgpu_include_dir}")
    find_library(wgpu_library wgpu_native PATHS "${prefix}" PATH_SUFFIXES lib "lib/${CMAKE_LIBRARY_ARCHITECTURE}"
                 NO_DEFAULT_PATH NO_CACHE)
  endif()
  if(NOT wgpu_library)
    longfold_fetch(wgpu-native prefix)
    set(wgpu_include_dir "${prefix}/include")
    set(wgpu_library "${prefix}/lib/libwgpu_native${CMAKE_SHARED_LIBRARY_SUFFIX}")
  endif()
  message(STATUS "Using wgpu-native from ${wgpu_library}")

  add_library(wgpu::native SHARED IMPORTED)
  # The library has no SONAME: linked by its path, it would be asked for by that path at run time.
  set_target_properties(wgpu::native PROPERTIES
    IMPORTED_LOCATION "${wgpu_library}"
    IMPORTED_NO_SONAME TRUE
    INTERFACE_INCLUDE_DIRECTORIES "${wgpu_include_dir}")
endfunction()

# Only the header is used, which holds all of the code.
function(longfold_find_or_fetch_xxhash)
  longfold_ignore_foreign_toolchains()
  find_path(xxhash_include_dir xxhash.h NO_CACHE)
  if(NOT xxhash_include_dir)
    longfold_fetch(xxhash prefix)
    set(xxhash_include_dir "${prefix}/include")
  endif()
  message(STATUS "Using xxHash from ${xxhash_include_dir}")
  add_library(xxhash::headers INTERFACE IMPORTED)
  set_target_properties(xxhash::headers PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${xxhash_include_dir}")
endfunction()

# Installs the shared libraries that Longfold loads, each as one plain file under the name that the loader asks for,
# since a wheel cannot hold links. Takes the folder, with or without the word DESTINATION, and optionally a COMPONENT.
function(longfold_install_runtime)
  set(placement ${ARGN})
  if(NOT "DESTINATION" IN_LIST placement)
    list(PREPEND placement DESTINATION)
  endif()

  get_target_property(highway_type hwy::hwy TYPE)
  if(highway_type STREQUAL "SHARED_LIBRARY")
    install(FILES "$<TARGET_FILE:hwy::hwy>" ${placement} RENAME "$<TARGET_SONAME_FILE_NAME:hwy::hwy>")
  endif()

  if(LONGFOLD_WEBGPU)
    get_target_property(wgpu_library wgpu::native IMPORTED_LOCATION)
    file(REAL_PATH "${wgpu_library}" wgpu_file)
    install(FILES "${wgpu_file}" ${placement} RENAME "$<TARGET_FILE_NAME:wgpu::native>")
  endif()
endfunction()

if(NOT TARGET hwy::hwy)
  longfold_find_or_fetch(hwy 1.4 highway)
endif()
# The kernels keep arrays of vectors, which scalable vector types cannot form. The x86 sets left out would add compile
# time and no instruction that the kernels use.
set(unused_simd HWY_SVE HWY_SVE2 HWY_SVE_256 HWY_SVE2_128 HWY_RVV
                HWY_SSSE3 HWY_SSE4 HWY_AVX3_ZEN4 HWY_AVX3_SPR HWY_AVX10_2)
list(JOIN unused_simd "|" unused_simd)
if(longfold_needs_only_highway)
  return()
endif()
if(LONGFOLD_WEBGPU AND NOT TARGET wgpu::native)
  longfold_find_or_fetch_wgpu()
endif()
if(NOT TARGET nlohmann_json::nlohmann_json)
  longfold_find_or_fetch(nlohmann_json 3.11 nlohmann-json)
endif()
if(NOT TARGET xxhash::headers)
  longfold_find_or_fetch_xxhash()
endif()
if(LONGFOLD_BUILD_TESTS AND NOT TARGET GTest::gtest)
  longfold_find_or_fetch(GTest 1.12 googletest)
endif()
