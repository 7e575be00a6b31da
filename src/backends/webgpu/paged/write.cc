// The paged `store` and `encode`: rounds of paged/plan_writes.wgsl and the dispatches that do its jobs.
#include "backends/webgpu/attention/write.h"

#include <algorithm>
#include <limits>

#include "backends/webgpu/paged/paged.h"

namespace longfold::webgpu {
namespace {

/// Of a round. There is a list for each pool and side.
constexpr std::int64_t kMaxJobs = 4096;
constexpr std::size_t kPlanBytes =
    (BatchPlanner::kRotationEntries + 4 * kMaxJobs * WriteJobs::kEntriesEach) * sizeof(TableEntry);

/// `Params` in paged/plan_writes.wgsl.
struct PlanParams {
  BatchPlanner::Params batch{};
  std::array<std::uint32_t, 2> starts{};
  std::array<std::uint32_t, 2> strides{};
  std::uint32_t encodes = 0;
  std::uint32_t lists = BatchPlanner::kRotationEntries;
  std::uint32_t first_job = 0;
  std::uint32_t job_count = 0;
};

class PagedWriter {
 public:
  PagedWriter(Context& context, const core::PagedCall& call, std::int64_t tokens)
      : context_(context),
        call_(call),
        tokens_(tokens),
        plan_(context.stream.reserve(context.paged_jobs, kPlanBytes)),
        planner_(context, call, tokens, plan_, 0) {}

  void store(const Tensor& keys, const Tensor& values) {
    const std::array sources{place_input(context_, {keys}), place_input(context_, {values})};
    const PlanParams params{.starts = {sources[0].start(), sources[1].start()},
                            .strides = {sources[0].strides[0], sources[1].strides[0]}};
    const core::PageFormat& cold = call_.format.cold;
    in_rounds(params, tokens_ / core::kPageTokens + 2 * call_.rows(), [&](int pool, const core::SideFormat& format) {
      const bool is_keys = format.side == core::Side::kKeys;
      write(pool,
            {.format = format,
             .heads = call_.format.kv_heads,
             .source = is_keys ? &keys : &values,
             .jobs = {},
             .range = cold.side(format.side).range(),
             .values = is_keys ? &values : nullptr,
             .value_range = cold.values.range()},
            sources.at(is_keys ? 0 : 1));
    });
  }

  void encode() {
    const Pool& exact = planner_.pool(BatchPlanner::kExact);
    const PlanParams params{
        .strides = {word(16 / size_of(exact.format.keys.dtype)), word(16 / size_of(exact.format.values.dtype))},
        .encodes = 1};
    in_rounds(params, call_.slots(), [&](int pool, const core::SideFormat& format) {
      if (pool != BatchPlanner::kCold) return;
      write(pool,
            {.format = format,
             .heads = call_.format.kv_heads,
             .source = nullptr,
             .jobs = {},
             .source_head_stride = exact.format.keys.head_stride},
            {exact.buffer(), {}, {}});
    });
  }

 private:
  /// Calls `write_side(pool, format)` for each list of each round.
  template <typename WriteSide>
  void in_rounds(PlanParams params, std::int64_t jobs, const WriteSide& write_side) {
    const auto& [keys, values] = call_.format.cold;
    const std::int64_t job_work =
        core::kPageTokens * work_per_token(keys.dim > values.dim ? keys : values, call_.format.kv_heads);
    const std::int64_t most =
        std::clamp<std::int64_t>(context_.gpu.capabilities().work_per_submit / job_work, 1, kMaxJobs);
    for (std::int64_t first = 0; first < jobs; first += most) {
      round_jobs_ = std::min(most, jobs - first);
      params.first_job = word(first);
      params.job_count = word(round_jobs_);
      planner_.dispatch("paged/plan_writes.wgsl", params);
      for (const int index : {BatchPlanner::kCold, BatchPlanner::kExact}) {
        const Pool& pool = planner_.pool(index);
        if (pool.tensor == nullptr) continue;
        write_side(index, pool.format.keys);
        write_side(index, pool.format.values);
      }
    }
  }

  void write(int pool, const core::WriteCall& call, const Operand& source) {
    const core::SideFormat& format = call.format;
    const std::size_t list = 2 * pool + static_cast<int>(format.side);
    context_.stream.begin_dispatch(
        0, std::min(round_jobs_ * core::kPageTokens, tokens_) * work_per_token(format, call.heads));
    dispatch_write(context_, call,
                   {plan_,
                    word(BatchPlanner::kRotationEntries + list * round_jobs_ * WriteJobs::kEntriesEach),
                    static_cast<std::size_t>(round_jobs_),
                    planner_.rotation(format.side),
                    source,
                    {std::vector{source.buffer}, std::vector{planner_.pool(pool).buffer()}}});
  }

  Context& context_;
  const core::PagedCall& call_;
  std::int64_t tokens_;
  WGPUBuffer plan_;
  BatchPlanner planner_;
  std::int64_t round_jobs_ = 0;
};

}  // namespace

void PagedOperations::store(const core::PagedCall& call, const Tensor& keys, const Tensor& values) {
  for (const NamedTensor& pool : {NamedTensor{"pages", call.batch.pages}, {"exact_pages", call.batch.exact_pages}}) {
    require_apart("store", pool, {{"k", keys}, {"v", values}});
  }
  context_.run([&] { PagedWriter(context_, call, keys.shape()[0]).store(keys, values); });
}

void PagedOperations::encode(const core::PagedCall& call) {
  require_apart("encode", {"pages", call.batch.pages}, {{"exact_pages", call.batch.exact_pages}});
  context_.run([&] { PagedWriter(context_, call, std::numeric_limits<std::int32_t>::max()).encode(); });
}

}  // namespace longfold::webgpu
