# Reading the standard library's headers is about half of the time that an ordinary file takes to compile.
include_guard(GLOBAL)

# Precompiles those headers for a target, and any others that follow its name. A launcher such as ccache saves more than
# that, and could not share objects between build trees whose precompiled headers differ.
function(longfold_precompile target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE
      <algorithm> <array> <atomic> <cmath> <cstring> <functional> <map> <memory> <mutex> <numeric> <optional> <ostream>
      <span> <string> <vector> ${ARGN})
  endif()
endfunction()
