// Building error messages.
#pragma once

#include <sstream>
#include <string>

#include "longfold/error.h"
#include "longfold/tensor.h"

namespace longfold::core {

inline std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (std::size_t axis = 0; axis < shape.size(); ++axis) stream << (axis == 0 ? "" : ", ") << shape[axis];
  return stream << ']';
}

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.exceptions(std::ios::badbit);  // Or a failed allocation would silently cut the text.
  (stream << ... << parts);
  return stream.str();
}

/// Throws `InvalidArgument` with the joined parts unless `holds`.
template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw InvalidArgument(text(parts...));
}

}  // namespace longfold::core
