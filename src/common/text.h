// Building error messages.
#pragma once

#include <initializer_list>
#include <ostream>
#include <string>

#include "longfold/error.h"
#include "longfold/tensor.h"

namespace longfold::core {

inline std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (std::size_t axis = 0; axis < shape.size(); ++axis) stream << (axis == 0 ? "" : ", ") << shape[axis];
  return stream << ']';
}

/// Refers to anything that can be written to a stream. With the types erased, a message adds a few stores to its caller
/// and not a stream's whole code, which would take longer to compile than all the rest of most files.
class TextPart {
 public:
  template <typename T>
  TextPart(const T& value)
      : value_(&value),  // NOLINT(bugprone-multi-level-implicit-pointer-conversion): a part may be a pointer.
        write_([](std::ostream& stream, const void* part) { stream << *static_cast<const T*>(part); }) {}
  /// Literals of every length share this one.
  TextPart(const char* characters);

  void write_to(std::ostream& stream) const { write_(stream, value_); }

 private:
  const void* value_;
  void (*write_)(std::ostream&, const void*);
};

std::string join_parts(std::initializer_list<TextPart> parts);
[[noreturn]] void throw_invalid_argument(std::initializer_list<TextPart> parts);

template <typename... Parts>
std::string text(const Parts&... parts) {
  return join_parts({parts...});
}

/// Throws `InvalidArgument` with the joined parts unless `holds`.
template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw_invalid_argument({parts...});
}

}  // namespace longfold::core
