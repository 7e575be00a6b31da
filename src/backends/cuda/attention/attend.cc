// Describes a call of `attend` to the kernels, and picks one for each item.
#include <algorithm>
#include <array>
#include <limits>
#include <ranges>

#include "backends/cuda/attention/attend_launch.h"
#include "backends/cuda/attention/operations.h"
#include "backends/cuda/runtime/context.h"
#include "common/numbers.h"
#include "common/text.h"

namespace longfold::cuda {
namespace {

constexpr int kWidestFast = 256;
/// From here on the prefill kernel is the faster, over pages that it can read as they are, and over others.
constexpr int kPrefillRows = 9;
constexpr int kRestoringRows = 65;
/// Unless one KV head takes more.
constexpr std::int64_t kMostRestoredBytes = std::int64_t{256} << 20;

enum class Route : std::uint8_t { kGeneral, kDecode, kPrefill };

bool is_16_bit(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }
bool is_aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 16 == 0; }

/// Joins spans into extents. This is the one loop of a call that visits every page.
void add_spans(std::vector<Extent>& extents, std::span<const core::Span> spans) {
  int page = extents.empty() ? 0 : extents.back().first_page + extents.back().pages;
  for (auto first = spans.begin(); first != spans.end();) {
    const auto follows = [&](const core::Span& span, const core::Span& before) {
      return before.count == kPageTokens && span.position == before.end() && span.keys.buffer == before.keys.buffer &&
             span.values.buffer == before.values.buffer;
    };
    const auto steps = [](const core::Span& span, const core::Span& before) {
      return std::pair(span.keys.offset - before.keys.offset, span.values.offset - before.values.offset);
    };
    auto end = first + 1;
    const auto step = end != spans.end() && follows(*end, *first) ? steps(*end, *first) : steps(*first, *first);
    while (end != spans.end() && follows(*end, end[-1]) && steps(*end, end[-1]) == step) ++end;
    const auto pages = static_cast<int>(end - first);
    extents.push_back({address_of(first->keys), address_of(first->values), step.first, step.second, page, pages,
                       static_cast<int>(first->position), static_cast<int>(end[-1].end() - first->position)});
    page += pages;
    first = end;
  }
}

class Dispatcher {
 public:
  Dispatcher(Call& call, const core::AttendCall& attend) : call_(call), attend_(attend) {
    params_.heads = attend.kv_heads;
    params_.group = attend.group();
    params_.key_dim = attend.key_dim();
    params_.value_dim = attend.value_dim();
    params_.window = static_cast<int>(attend.window);
    params_.causal = attend.causal;
    params_.scale = attend.scale * kLog2e;
    params_.softcap = attend.softcap * kLog2e;
    params_.sink_logits = sent(attend.sink_logits);
    params_.query_bias = sent(attend.channels.query_bias);
    params_.key_scale = sent(attend.channels.key_scale);
    params_.key_bias = sent(attend.channels.key_bias);
    params_.value_scale = sent(attend.channels.value_scale);
    params_.value_bias = sent(attend.channels.value_bias);
  }

  void run() {
    std::array<std::vector<Work>, 3> routes;
    for (Work& work : describe_all()) routes.at(static_cast<std::size_t>(route_of(work))).push_back(std::move(work));
    auto& [general, decode, prefill] = routes;

    if (!general.empty()) launch_attention(call_, params_, general, general_kernel(params_));
    if (decode.empty() && prefill.empty()) return;
    if (is_dense()) params_.suspicion = const_cast<int*>(call_.table<int>(std::array{0}));  // It is scratch memory.
    if (!decode.empty()) launch_attention(call_, params_, decode, decode_kernel(params_));
    if (!prefill.empty()) run_prefill(prefill);
    if (!is_dense()) return;
    std::ranges::move(prefill, std::back_inserter(decode));
    launch_repair(call_, params_, decode);
  }

  Decoding decoding() {
    std::vector<Work> works = describe_all();
    const bool decodes = std::ranges::all_of(works, [&](const Work& work) { return can_decode(work); });
    return {params_, std::move(works), decodes ? decode_kernel(params_) : general_kernel(params_)};
  }

 private:
  std::vector<Work> describe_all() {
    std::vector<Work> works;
    works.reserve(attend_.items.size());
    for (const core::AttendItem& item : attend_.items) works.push_back(describe(item));
    return works;
  }

  const float* sent(std::span<const float> entries) { return entries.empty() ? nullptr : call_.table(entries); }
  bool is_dense() const { return formats_[kPrefillList] != nullptr && formats_[kPrefillList]->keys.dense; }

  int list_of(const core::PageFormat& format) {
    int list = format.is_quantized() ? kQuantizedList : kQuantizedList + 1;
    while (formats_.at(list) != nullptr && formats_.at(list) != &format && *formats_.at(list) != format) ++list;
    if (formats_.at(list) != nullptr) return list;
    formats_.at(list) = &format;
    params_.layouts[list] = {layout_of(format.keys), layout_of(format.values)};
    if (list != kQuantizedList) return list;
    for (const core::SideFormat* side : {&format.keys, &format.values}) {
      SideCodec& codec = params_.codecs[static_cast<int>(side->side)];
      codec = codec_of(*side);
      if (side->basis) codec.basis = turning_of(call_, *side->basis);
    }
    return list;
  }

  Work describe(const core::AttendItem& item) {
    const std::int64_t rows = item.count() * params_.group;
    core::require(rows < std::int64_t{1} << 30, "attention on CUDA: too many queries and heads for one call");
    params_.queries = call_.input(item.queries);
    params_.out = call_.output(item.out);
    params_.lse = item.lse ? call_.output(*item.lse) : View();
    params_.mask = item.mask ? call_.input(*item.mask) : View();
    Work work{};
    work.item.queries = params_.queries.data;
    work.item.out = params_.out.data;
    work.item.lse = static_cast<float*>(params_.lse.data);
    work.item.mask = params_.mask.data;
    work.item.rows = static_cast<int>(rows);
    work.item.position = static_cast<int>(item.position);
    const core::KeyRange visible = attend_.visible(item.position, item.position + item.count() - 1);
    for (const core::Run& run : item.runs) {
      add_spans(work.lists.at(list_of(*run.format)), core::overlapping(run.spans, visible));
      for (int side = 0; side < 2; ++side) {
        const core::BasisRows& basis = run.bases.at(side);
        if (basis.buffer == nullptr || !run.format->is_quantized()) continue;
        work.item.bases[side] = address_of({basis.buffer});
        work.item.basis_rows[side] = basis.rows;
      }
    }
    return work;
  }

  /// Whether a list is rows of one 16-bit type that can be loaded 16 bytes at a time.
  bool has_plain_rows(const Work& work, int list) const {
    const auto& [keys, values] = params_.layouts[list];
    const auto is_plain = [&](const SideLayout& side) {
      return !side.is_quantized && side.dtype == keys.dtype && side.step == 1 && side.dim % 8 == 0 &&
             (side.head_bytes | side.token_bytes) % 16 == 0;
    };
    const auto begins_well = [](const Extent& extent) { return is_aligned(extent.keys) && is_aligned(extent.values); };
    return is_16_bit(keys.dtype) && is_plain(keys) && is_plain(values) &&
           std::ranges::all_of(work.lists.at(list), begins_well);
  }

  bool can_decode(const Work& work) const {
    const auto suits = [&](int list) {
      if (work.pages(list) == 0) return true;
      return list == kQuantizedList ? can_decode_codes(params_) : has_plain_rows(work, list);
    };
    return std::max(params_.key_dim, params_.value_dim) <= kWidestFast && work.item.mask == nullptr &&
           std::ranges::all_of(std::views::iota(0, kLists), suits);
  }

  bool needs_restoring(const Work& work, int list) const {
    return work.pages(list) > 0 &&
           (!has_plain_rows(work, list) || params_.layouts[list].keys.dtype != params_.queries.dtype);
  }

  /// Restoring rounds a page to the type of the queries, which must have its range.
  bool can_prefill(const Work& work, int list) const {
    const auto& [keys, values] = params_.layouts[list];
    const bool has_range =
        params_.queries.dtype == DType::kBF16 || (keys.dtype == DType::kF16 && values.dtype == DType::kF16);
    return !needs_restoring(work, list) || (has_range && !is_dense());
  }

  Route route_of(const Work& work) const {
    const Attend& p = params_;
    const bool has_channels =
        std::ranges::any_of(std::array{p.query_bias, p.key_scale, p.key_bias, p.value_scale, p.value_bias},
                            [](auto* x) { return x != nullptr; });
    if (has_channels || std::max(p.key_dim, p.value_dim) > kWidestFast) return Route::kGeneral;
    const bool decodes = can_decode(work);
    bool prefills = is_16_bit(p.queries.dtype) && p.out.dtype == p.queries.dtype && is_aligned(work.item.queries) &&
                    p.queries.strides[2] == 1 &&
                    (p.queries.strides[0] | p.queries.strides[1] | p.key_dim | p.value_dim) % 8 == 0;
    bool restores = false;
    for (int list = 0; list < kLists; ++list) {
      if (work.pages(list) == 0) continue;
      prefills = prefills && can_prefill(work, list);
      restores = restores || needs_restoring(work, list);
    }
    const int least_rows = restores ? (decodes ? kRestoringRows : kPrefillRows) : (decodes ? kPrefillRows : 0);
    if (prefills && work.item.rows >= least_rows) return Route::kPrefill;
    return decodes ? Route::kDecode : Route::kGeneral;
  }

  std::int64_t restored_head_bytes(const Work& work) const {
    std::int64_t pages = 0;
    for (int list = 0; list < kLists; ++list) pages += needs_restoring(work, list) ? work.pages(list) : 0;
    return pages * 2 * kPageTokens * (params_.key_dim + params_.value_dim);
  }

  /// Takes as many items at once as there is room to restore, or else some heads of one.
  void run_prefill(std::span<const Work> works) {
    while (!works.empty()) {
      std::size_t count = 1;
      std::int64_t head_bytes = restored_head_bytes(works[0]);
      for (; count < works.size(); ++count) {
        const std::int64_t more = head_bytes + restored_head_bytes(works[count]);
        if (more * attend_.kv_heads > kMostRestoredBytes) break;
        head_bytes = more;
      }
      const std::int64_t most = std::max<std::int64_t>(kMostRestoredBytes / std::max<std::int64_t>(head_bytes, 1), 1);
      const auto heads = static_cast<int>(
          core::ceil_div<std::int64_t>(attend_.kv_heads, core::ceil_div<std::int64_t>(attend_.kv_heads, most)));
      for (int first = 0; first < attend_.kv_heads; first += heads) {
        call_.reusing_memory(
            [&] { prefill_heads(works.first(count), first, std::min(heads, attend_.kv_heads - first)); });
      }
      works = works.subspan(count);
    }
  }

  void prefill_heads(std::span<const Work> works, int first_head, int heads) {
    Attend params = params_;
    params.first_head = first_head;
    params.heads = heads;
    std::vector<Work> joined;
    for (const Work& work : works) {
      std::vector<Extent>& extents = joined.emplace_back(Work{work.item, {}}).lists[kPrefillList];
      for (int list = 0; list < kLists; ++list) {
        std::ranges::copy(needs_restoring(work, list) ? restored(params, work, list) : work.lists.at(list),
                          std::back_inserter(extents));
      }
      std::ranges::sort(extents, {}, &Extent::position);
      int page = 0;
      for (Extent& extent : extents) extent.first_page = std::exchange(page, page + extent.pages);
    }
    if (!is_dense()) {
      params.layouts[kPrefillList] = {layout_of({core::Side::kKeys, params.key_dim, params.queries.dtype}),
                                      layout_of({core::Side::kValues, params.value_dim, params.queries.dtype})};
    }
    launch_attention(call_, params, joined, prefill_kernel(params));
  }

  /// Restores a list, and returns its extents there. They begin where the first KV head would.
  std::vector<Extent> restored(Attend& params, const Work& work, int list) {
    const std::int64_t key_bytes = std::int64_t{2} * kPageTokens * params.key_dim;
    const std::int64_t value_bytes = std::int64_t{2} * kPageTokens * params.value_dim;
    const std::int64_t page_bytes = params.heads * (key_bytes + value_bytes);
    auto* pages = call_.scratch<std::byte>(work.pages(list) * page_bytes);
    set_table(call_, params, {&work, 1});
    restore_pages(call_, params, list, work.pages(list), pages);
    std::vector<Extent> extents = work.lists.at(list);
    for (Extent& extent : extents) {
      const std::byte* first = pages + extent.first_page * page_bytes;
      extent.keys = first - params.first_head * key_bytes;
      extent.values = first + params.heads * key_bytes - params.first_head * value_bytes;
      extent.key_step = extent.value_step = page_bytes;
    }
    return extents;
  }

  Call& call_;
  const core::AttendCall& attend_;
  Attend params_{};
  std::array<const core::PageFormat*, kLists> formats_{};
};

}  // namespace

void attend(Call& call, const core::AttendCall& attend) { Dispatcher(call, attend).run(); }

Decoding describe_decoding(Call& call, const core::AttendCall& attend) { return Dispatcher(call, attend).decoding(); }

}  // namespace longfold::cuda
