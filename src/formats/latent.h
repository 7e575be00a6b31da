// Pages whose keys are also their values, as latent attention needs. They have no side of values.
#pragma once

#include <array>
#include <span>

#include "formats/format.h"

namespace longfold::core {

/// The format of such a page has that of its keys for both sides, so whatever reads its values finds the keys.
inline bool is_latent(const PageFormat& format) { return format.values.side == Side::kKeys; }

inline std::span<const Side> stored_sides(const PageFormat& format) {
  static constexpr std::array kBoth{Side::kKeys, Side::kValues};
  return std::span(kBoth).first(is_latent(format) ? 1 : 2);
}

}  // namespace longfold::core
