# cmake -DFOLDER=... -DOUTPUT=... -P embed_wgsl.cmake: writes the C++ file that defines longfold::webgpu::wgsl_file.
file(GLOB_RECURSE paths RELATIVE "${FOLDER}" "${FOLDER}/*.wgsl")
set(cases "")
foreach(path IN LISTS paths)
  file(READ "${FOLDER}/${path}" text)
  string(APPEND cases "  if (path == \"${path}\") return R\"wgsl(${text})wgsl\";\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"longfold/error.h\"
#include \"backends/webgpu/runtime/shader.h\"

std::string_view longfold::webgpu::wgsl_file(std::string_view path) {
${cases}  throw Error(\"no shader file is named \" + std::string(path));
}
")
