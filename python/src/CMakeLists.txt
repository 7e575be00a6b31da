find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS
                    arrays.cc basis_attention.cc delta_rule.cc errors.cc module.cc paged.cc pytorch.cc)
get_target_property(nanobind_library _core LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
target_compile_options(${nanobind_library} PRIVATE -w)
target_include_directories(_core PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(_core PRIVATE longfold)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
install(TARGETS _core LIBRARY DESTINATION longfold)
longfold_install_runtime(longfold)
# Under its own name, so that the process loads either this copy or PyTorch's, and has one pool of threads.
if(OpenMP_gomp_LIBRARY)
  file(REAL_PATH "${OpenMP_gomp_LIBRARY}" gomp_file)
  install(FILES "${gomp_file}" DESTINATION longfold RENAME libgomp.so.1)
endif()
