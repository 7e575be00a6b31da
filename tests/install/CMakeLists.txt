# An outside project. tests/python/test_install.py builds it against an installed Longfold.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES C CXX)

if(LONGFOLD_SOURCE)
  add_subdirectory("${LONGFOLD_SOURCE}" longfold)
else()
  find_package(longfold 0.1 REQUIRED)
endif()

foreach(source IN ITEMS from_c.c from_cpp.cc)
  cmake_path(GET source STEM program)
  add_executable(${program} ${source})
  target_link_libraries(${program} PRIVATE longfold::longfold m)
  target_compile_options(${program} PRIVATE -Wall -Wextra -Wpedantic -Werror)
endforeach()
if(LONGFOLD_SOURCE)
  get_directory_property(longfold_VERSION DIRECTORY "${LONGFOLD_SOURCE}" DEFINITION PROJECT_VERSION)
endif()
target_compile_definitions(from_c PRIVATE "EXPECTED_VERSION=\"${longfold_VERSION}\"")
set_target_properties(from_c PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)

add_executable(embedded_decode ../../examples/embedded_decode.cc)
target_link_libraries(embedded_decode PRIVATE longfold::longfold longfold::wgpu)
