// For a caller that must know a file's formats before it makes a cache for it.
#pragma once

#include <string>

#include "longfold/cache.h"

namespace longfold::file {

/// Reads only the header. No layer has a device.
CacheOptions saved_options(const std::string& path);

}  // namespace longfold::file
