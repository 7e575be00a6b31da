# Under CMAKE_UNITY_BUILD, the files of a folder are compiled as one unit, since much of a small file's time goes to the
# same templates as its neighbours'. They must then not reuse a name, even in an unnamed namespace.
function(longfold_group_by_folder target)
  # Highway has each of the CPU's kernels include itself, and each of those WebGPU files has its own `Params`.
  set(apart "backends/cpu/|backends/webgpu/(attention/(expand|merge|write)|delta/delta_activations)\\.cc$")
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE name)
    if(NOT name MATCHES "${apart}" AND name MATCHES "^src/(.+)/")
      string(MAKE_C_IDENTIFIER ${CMAKE_MATCH_1} folder)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
    endif()
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
endfunction()
