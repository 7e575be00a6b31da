# Machine code for Ampere and Ada, and for Hopper; newer GPUs compile Ampere's PTX when they first meet a kernel.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80 90a-real CACHE STRING "The GPUs to compile for")
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "There is no nvcc, so NVIDIA's is fetched from PyPI. -DLONGFOLD_CUDA=OFF leaves CUDA out.")
  longfold_fetch(nvcc toolkit)
  unset(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc" CACHE FILEPATH "The CUDA compiler" FORCE)
endif()
enable_language(CUDA)
# That target was made before they were known, and CMake 3.25 insists on them.
set_target_properties(longfold PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
find_package(CUDAToolkit 12.1 REQUIRED GLOBAL)

add_library(longfold_cuda OBJECT ${cuda_sources})

target_include_directories(longfold_cuda PRIVATE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
# Not CUDA_STANDARD, which CMake before 3.25.2 lowers to 17.
target_compile_options(longfold_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr>")
# The static runtime looks for the driver only when it is first called, so the library loads without one.
target_link_libraries(longfold_cuda PRIVATE CUDA::cudart_static)
