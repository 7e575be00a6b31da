# The shared library, its headers, and the files for find_package(longfold). It brings its own Highway and wgpu-native, in
# a folder where they cannot meet anyone else's.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(GENERATE OUTPUT nothing.cc CONTENT "")
add_library(longfold_shared SHARED "${PROJECT_BINARY_DIR}/nothing.cc")
target_link_libraries(longfold_shared PRIVATE "$<BUILD_INTERFACE:$<LINK_LIBRARY:WHOLE_ARCHIVE,longfold>>")
target_link_options(longfold_shared PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map"
                                            LINKER:--no-undefined)
target_include_directories(longfold_shared INTERFACE "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_compile_features(longfold_shared INTERFACE cxx_std_20)
set_target_properties(longfold_shared PROPERTIES
  OUTPUT_NAME longfold EXPORT_NAME longfold VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LIBRARY_OUTPUT_DIRECTORY shared LINK_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/exports.map" INSTALL_RPATH "$ORIGIN/longfold")

# The Python package's own installation must not take these along.
set(placement COMPONENT sdk)
if(LONGFOLD_BUILD_PYTHON)
  list(APPEND placement EXCLUDE_FROM_ALL)
endif()
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/longfold")
write_basic_package_version_file(longfoldConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS longfold_shared EXPORT longfold LIBRARY ${placement})
if(LONGFOLD_WEBGPU)
  set_target_properties(longfold_wgpu PROPERTIES EXPORT_NAME wgpu)
  target_include_directories(longfold_wgpu INTERFACE "$<INSTALL_INTERFACE:${CMAKE_INSTALL_LIBDIR}/longfold/include>")
  target_link_libraries(longfold_wgpu INTERFACE
    "$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}/longfold/libwgpu_native${CMAKE_SHARED_LIBRARY_SUFFIX}>")
  get_target_property(wgpu_headers wgpu::native INTERFACE_INCLUDE_DIRECTORIES)
  install(TARGETS longfold_wgpu EXPORT longfold)
  install(FILES "${wgpu_headers}/webgpu.h" "${wgpu_headers}/wgpu.h" DESTINATION "${CMAKE_INSTALL_LIBDIR}/longfold/include"
          ${placement})
endif()
install(EXPORT longfold NAMESPACE longfold:: FILE longfoldConfig.cmake DESTINATION "${package_folder}" ${placement})
install(FILES "${PROJECT_BINARY_DIR}/longfoldConfigVersion.cmake" DESTINATION "${package_folder}" ${placement})
install(FILES LICENSE NOTICE DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/longfold" ${placement})
install(DIRECTORY include/longfold TYPE INCLUDE ${placement})
longfold_install_runtime(DESTINATION "${CMAKE_INSTALL_LIBDIR}/longfold" ${placement})
