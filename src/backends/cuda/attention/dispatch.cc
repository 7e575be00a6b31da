#include "backends/cuda/attention/dispatch.h"

#include <algorithm>
#include <array>

#include "formats/latent.h"

namespace longfold::cuda {
namespace {

/// From here on the prefill kernel is faster than those for few rows, over pages that it can read as they are, and over
/// others.
constexpr int kPrefillRows = 9;
constexpr int kRestoringRows = 65;
/// The same for wide heads. Over an exact latent it is the faster for any number of rows.
constexpr int kWidePrefillRows = 17;
constexpr int kWideRestoringRows = 321;

bool is_16_bit(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }

/// Whether a list is rows of one 16-bit type that can be loaded 16 bytes at a time.
bool has_plain_rows(const ListLayout& list) {
  const auto is_plain = [&](const SideLayout& side) {
    return !side.is_quantized && side.dtype == list.keys.dtype && side.step == 1 && side.dim % 8 == 0 &&
           (side.head_stride | side.token_bytes) % 16 == 0;
  };
  return is_16_bit(list.keys.dtype) && is_plain(list.keys) && is_plain(list.values);
}

bool has_plain_codes(const Attend& p) {
  return p.codecs[0].stage_count == 1 && p.codecs[1].stage_count == 1 && !p.has_basis();
}

bool has_plain_queries(const Attend& p) {
  return is_16_bit(p.queries.dtype) && p.out.dtype == p.queries.dtype &&
         reinterpret_cast<std::uintptr_t>(p.queries.data) % 16 == 0 && p.queries.strides[2] == 1 &&
         (p.queries.strides[0] | p.queries.strides[1] | p.key_dim | p.value_dim) % 8 == 0;
}

/// Restoring rounds a page to the type of the queries, which must have its range.
bool can_restore(const Attend& p, const ListLayout& list) {
  const bool is_f16 = list.keys.dtype == DType::kF16 && list.values.dtype == DType::kF16;
  return !p.is_dense && (p.queries.dtype == DType::kBF16 || is_f16);
}

Attend contiguous_call(const core::PageFormat& format, DType queries) {
  Attend params{};
  params.key_dim = format.keys.dim;
  params.value_dim = format.values.dim;
  params.heads = 1;
  params.queries = params.out = {nullptr, queries, {params.key_dim, params.key_dim, 1}};
  return params;
}

}  // namespace

std::string_view name_of(Route route) {
  constexpr std::array<std::string_view, kRoutes> kNames{"general", "decode", "sliced", "prefill"};
  return kNames.at(static_cast<std::size_t>(route));
}

AttendKernel kernel_of(Route route, const Attend& params) {
  constexpr std::array kKernels{general_kernel, decode_kernel, sliced_kernel, prefill_kernel};
  return kKernels.at(static_cast<std::size_t>(route))(params);
}

Routing routing_of(const Attend& params, unsigned lists, bool has_aligned_pages) {
  const Attend& p = params;
  const bool has_channels =
      std::ranges::any_of(std::array{p.query_bias, p.key_scale, p.key_bias, p.value_scale, p.value_bias},
                          [](auto* x) { return x != nullptr; });
  if (has_channels || !has_aligned_pages) return {Route::kGeneral, Routing::kNever, 0};

  bool decodes = !p.is_wide() && p.mask.data == nullptr;
  bool slices = true;
  bool prefills = has_plain_queries(p);
  unsigned restored = 0;
  for (int list = 0; list < kLists; ++list) {
    if ((lists >> list & 1U) == 0) continue;
    const ListLayout& layout = p.layouts[list];
    const bool is_plain = has_plain_rows(layout);
    decodes = decodes && (list == kQuantizedList ? can_decode_codes(p) : is_plain);
    slices = slices && (list == kQuantizedList ? has_plain_codes(p) : is_plain);
    if (is_plain && layout.keys.dtype == p.queries.dtype) continue;
    restored |= 1U << list;
    prefills = prefills && can_restore(p, layout);
  }

  struct Choice {
    bool serves;
    Route for_few_rows;
    int least_prefill_rows;
    int least_restoring_rows;
  };
  // The first that serves is taken.
  const std::array<Choice, 5> choices{{{decodes, Route::kDecode, kPrefillRows, kRestoringRows},
                                       {slices && p.is_latent, Route::kSliced, 1, kWideRestoringRows},
                                       {slices && p.is_wide(), Route::kSliced, kWidePrefillRows, kWideRestoringRows},
                                       {slices, Route::kSliced, kPrefillRows, kRestoringRows},
                                       {true, Route::kGeneral, kPrefillRows, kPrefillRows}}};
  const Choice& choice = *std::ranges::find(choices, true, &Choice::serves);
  const int least_rows = restored != 0 ? choice.least_restoring_rows : choice.least_prefill_rows;
  return {choice.for_few_rows, prefills ? least_rows : Routing::kNever, restored, p.is_wide() && restored == 0};
}

Route route_of(const core::PageFormat& exact, const core::PageFormat& cold, std::int64_t rows, DType queries) {
  Attend params = contiguous_call(cold, queries);
  return routing_of(params, describe_pools(params, exact, cold)).route(rows);
}

bool suits_planned_step(const core::PageFormat& exact, const core::PageFormat& cold, int group, DType queries) {
  if (group <= kDecodeWarps) return true;
  Attend params = contiguous_call(cold, queries);
  const Routing routing = routing_of(params, describe_pools(params, exact, cold));
  return routing.step_route(group) == routing.route(group);
}

Attend describe_scores(Call& call, const core::AttendCall& scores, int heads, int key_dim, int value_dim) {
  const auto sent = [&](std::span<const float> entries) { return entries.empty() ? nullptr : call.table(entries); };
  Attend params{};
  params.heads = scores.kv_heads;
  params.group = params.most_rows = heads / scores.kv_heads;
  params.key_dim = key_dim;
  params.value_dim = value_dim;
  params.window = static_cast<int>(scores.window);
  params.causal = scores.causal;
  params.scale = scores.scale * kLog2e;
  params.softcap = scores.softcap * kLog2e;
  params.sinks = scores.device_sinks != nullptr ? call.input(*scores.device_sinks)
                                                : View{const_cast<float*>(sent(scores.sink_logits)), DType::kF32, {1}};
  params.query_bias = sent(scores.channels.query_bias);
  params.key_scale = sent(scores.channels.key_scale);
  params.key_bias = sent(scores.channels.key_bias);
  params.value_scale = sent(scores.channels.value_scale);
  params.value_bias = sent(scores.channels.value_bias);
  return params;
}

void describe_list(Attend& params, int list, const core::PageFormat& format, std::int64_t values_offset) {
  params.is_latent = core::is_latent(format);
  params.layouts[list] = {layout_of(format.keys), layout_of(format.values), params.is_latent ? 0 : values_offset};
  params.is_dense = format.keys.dense.has_value();
  if (list != kQuantizedList) return;
  params.codecs[0] = codec_of(format.keys);
  params.codecs[1] = codec_of(format.values);
}

unsigned describe_pools(Attend& params, const core::PageFormat& exact, const core::PageFormat& cold) {
  const auto describe = [&](int list, const core::PageFormat& format) {
    describe_list(params, list, format, params.heads * layout_of(format.keys).head_bytes);
    return 1U << list;
  };
  return describe(kExactList, exact) | (cold.is_quantized() ? describe(kQuantizedList, cold) : 0);
}

}  // namespace longfold::cuda
