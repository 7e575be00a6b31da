// What a file says of its cache and its sequence, and the tensors that follow from that.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "cache/cache_state.h"
#include "cache/file/container.h"

namespace longfold::file {

constexpr std::array kSides{core::Side::kKeys, core::Side::kValues};
constexpr const char* kGainsSuffix = ".gains";

/// The tokens that one layer stores.
struct Extent {
  std::int64_t first_position = 0;
  std::int64_t prefix = 0;
  std::int64_t cold = 0;
  std::int64_t cold_pages = 0;
  std::int64_t hot = 0;
  std::array<std::int64_t, 2> basis_rows{};  ///< By side.

  std::int64_t hot_position() const { return first_position + prefix + cold; }
};

/// As in "layers.3.cold.keys". The tensors that belong to one side of a tier add a suffix to its name.
std::string name_in(int layer, std::string_view part);
std::string name_in(int layer, std::string_view tier, core::Side side);
/// That of the tails of a side's pages.
std::string tail_suffix(const core::SideFormat& format);

/// None of them is empty. `dtype` is that of the file's exact tokens, here and below.
TensorTypes layer_tensors(const core::CacheState& cache, DType dtype, const std::vector<Extent>& extents);

Json describe(const core::CacheState& cache, DType dtype, const std::vector<Extent>& extents);

/// Moves the options out of the description: without devices, and as far as `Cache` can take them. It checks the rest.
CacheOptions take_options(Reader& reader);
/// Whether the writer has taken out the traces of truncated tokens.
bool is_recentred(const Reader& reader);
/// The pages of format version 1 have no gains, and its files no tensor for them.
bool has_gains(const Reader& reader);
/// Throws unless a cache has the options of a file. One that was given no `dtype` suits both 16-bit types.
void require_same_options(const Reader& reader, const CacheOptions& saved, const CacheOptions& options);
/// Throws unless the file has the codecs of `cache`, and just the tensors that its description implies.
std::vector<Extent> read_extents(const Reader& reader, const core::CacheState& cache, DType dtype);

}  // namespace longfold::file
