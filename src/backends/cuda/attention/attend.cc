// A call of `attend` that the host plans: lists each item's pages, and launches each kernel for the items that it
// serves.
#include <algorithm>
#include <array>

#include "backends/cuda/attention/attend_launch.h"
#include "backends/cuda/attention/operations.h"
#include "backends/cuda/attention/rotation_columns.h"
#include "backends/cuda/runtime/context.h"
#include "backends/cuda/runtime/errors.h"
#include "common/numbers.h"
#include "common/text.h"

namespace longfold::cuda {
namespace {

/// Unless one KV head takes more.
constexpr std::int64_t kMostRestoredBytes = std::int64_t{256} << 20;

bool is_aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 16 == 0; }

class Dispatcher {
 public:
  Dispatcher(Call& call, const core::AttendCall& attend)
      : call_(call),
        attend_(attend),
        params_(describe_scores(call, attend, attend.heads(), attend.key_dim(), attend.value_dim())) {}

  void run() {
    std::array<std::vector<Work>, kRoutes> routes;
    unsigned restored_lists = 0;
    for (const core::AttendItem& item : attend_.items) {
      Work work = describe(item);
      unsigned lists = 0;
      for (int list = 0; list < kLists; ++list) lists |= work.item.lists[list].pages > 0 ? 1U << list : 0;
      const Routing routing =
          routing_of(params_, lists, is_aligned(work.item.dense[0]) && is_aligned(work.item.dense[1]));
      const Route route = routing.route(work.item.rows);
      if (route == Route::kDecode || route == Route::kSliced) {
        params_.most_rows = std::max(params_.most_rows, work.item.rows);
      }
      if (route == Route::kPrefill) restored_lists |= routing.restored_lists;
      routes.at(static_cast<std::size_t>(route)).push_back(std::move(work));
    }
    auto& [general, decode, sliced, prefill] = routes;

    if (!general.empty()) launch_attention(call_, params_, general, general_kernel(params_));
    if (decode.empty() && sliced.empty() && prefill.empty()) return;
    if (params_.is_dense) params_.suspicion = const_cast<int*>(call_.table<int>(std::array{0}));  // It is scratch.
    params_.most_items = static_cast<int>(decode.size());
    if (!decode.empty()) launch_attention(call_, params_, decode, decode_kernel(params_));
    const core::PageFormat* codes = formats_[kQuantizedList];
    if (!sliced.empty() && codes != nullptr) send_columns(call_, params_, codes->keys);
    if (!sliced.empty()) launch_attention(call_, params_, sliced, sliced_kernel(params_));
    params_.restored_lists = restored_lists;
    run_prefill(prefill);
    if (!params_.is_dense) return;
    std::ranges::move(sliced, std::back_inserter(decode));
    std::ranges::move(prefill, std::back_inserter(decode));
    launch_repair(call_, params_, decode);
  }

 private:
  /// The list of a format, which `span` is a page of.
  int list_of(const core::PageFormat& format, const core::Span& span) {
    int list = format.is_quantized() ? kQuantizedList : kExactList;
    while (formats_.at(list) != nullptr && formats_.at(list) != &format && *formats_.at(list) != format) ++list;
    if (formats_.at(list) != nullptr) return list;
    formats_.at(list) = &format;
    describe_list(params_, list, format, span.values.offset - span.keys.offset);
    if (format.keys.basis) params_.codecs[0].basis = turning_of(call_, *format.keys.basis);
    if (format.values.basis) params_.codecs[1].basis = turning_of(call_, *format.values.basis);
    return list;
  }

  Work describe(const core::AttendItem& item) {
    const std::int64_t rows = item.count() * params_.group;
    core::require(rows * params_.heads < kUnbounded, "attention on CUDA: too many queries and heads for one call");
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
    work.item.end = kUnbounded;
    const core::KeyRange visible = attend_.visible(item.position, item.position + item.count() - 1);
    for (const core::Run& run : item.runs) {
      const std::span<const core::Span> spans = core::overlapping(run.spans, visible);
      if (!spans.empty()) add(work, run, spans);
    }
    return work;
  }

  void add(Work& work, const core::Run& run, std::span<const core::Span> spans) {
    const int index = list_of(*run.format, spans[0]);
    PageList& list = work.item.lists[index];
    if (params_.is_dense) {
      work.item.begin = static_cast<int>(spans.front().position);
      work.item.end = static_cast<int>(spans.back().end());
      work.item.dense[0] = dense_tokens(spans, core::Side::kKeys, params_.layouts[index].keys);
      work.item.dense[1] = dense_tokens(spans, core::Side::kValues, params_.layouts[index].values);
    } else if (run.entries.buffer != nullptr && list.pages == 0) {
      list.first = reinterpret_cast<const PageEntry*>(address_of(run.entries)) + (spans.data() - run.spans.data());
      list.first_pages = static_cast<int>(spans.size());
    } else {
      for (const core::Span& span : spans) {
        work.rest.at(index).push_back({address_of(span.keys), static_cast<int>(span.position), span.count});
      }
    }
    list.pages += static_cast<int>(spans.size());
    for (int side = 0; side < 2 && index == kQuantizedList; ++side) {
      const core::BasisRows& basis = run.bases.at(side);
      if (basis.buffer == nullptr) continue;
      work.item.bases[side] = address_of({basis.buffer});
      work.item.basis_rows[side] = basis.rows;
    }
  }

  /// Kernels take dense tokens to lie evenly apart. Those of a host tensor that was uploaded in pieces are joined.
  const std::byte* dense_tokens(std::span<const core::Span> spans, core::Side side, const SideLayout& layout) {
    if (spans.front().side(side).buffer == spans.back().side(side).buffer) return address_of(spans.front().side(side));
    const std::int64_t begin = spans.front().position;
    auto* joined = call_.scratch<std::byte>((spans.back().end() - begin) * layout.token_bytes);
    for (const core::Span& span : spans) {
      check(cudaMemcpyAsync(joined + (span.position - begin) * layout.token_bytes, address_of(span.side(side)),
                            span.count * layout.token_bytes, cudaMemcpyDeviceToDevice, call_.stream()),
            "copying");
    }
    return joined;
  }

  std::int64_t restored_head_bytes(const Work& work) const {
    std::int64_t pages = 0;
    for (int list = 0; list < kLists; ++list) pages += params_.restores(list) ? work.item.lists[list].pages : 0;
    return pages * params_.restored_head_bytes();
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
      Attend params = params_;
      for (params.first_head = 0; params.first_head < attend_.kv_heads; params.first_head += heads) {
        params.heads = std::min(heads, attend_.kv_heads - params.first_head);
        call_.reusing_memory([&] { launch_attention(call_, params, works.first(count), prefill_kernel(params)); });
      }
      works = works.subspan(count);
    }
  }

  Call& call_;
  const core::AttendCall& attend_;
  Attend params_;
  std::array<const core::PageFormat*, kLists> formats_{};
};

}  // namespace

void attend(Call& call, const core::AttendCall& attend) { Dispatcher(call, attend).run(); }

}  // namespace longfold::cuda
