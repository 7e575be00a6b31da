#include "common/text.h"

#include <sstream>

namespace longfold::core {

TextPart::TextPart(const char* characters)
    : value_(characters),
      write_([](std::ostream& stream, const void* part) { stream << static_cast<const char*>(part); }) {}

std::string join_parts(std::initializer_list<TextPart> parts) {
  std::ostringstream stream;
  stream.exceptions(std::ios::badbit);  // Or a failed allocation would silently cut the text.
  for (const TextPart& part : parts) part.write_to(stream);
  return stream.str();
}

void throw_invalid_argument(std::initializer_list<TextPart> parts) { throw InvalidArgument(join_parts(parts)); }

}  // namespace longfold::core
