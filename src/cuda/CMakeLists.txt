# Machine code for Ampere and Ada, and for Hopper; newer GPUs compile Hopper's PTX when they first meet a kernel.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.1 REQUIRED GLOBAL)

add_library(longfold_cuda OBJECT ${cuda_sources})
set_target_properties(longfold_cuda PROPERTIES CUDA_STANDARD 20 CUDA_EXTENSIONS OFF)
target_include_directories(longfold_cuda PRIVATE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_compile_options(longfold_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
# The static runtime looks for the driver only when it is first called, so the library loads without one.
target_link_libraries(longfold_cuda PRIVATE CUDA::cudart_static)
