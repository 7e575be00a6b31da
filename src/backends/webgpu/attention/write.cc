#include "backends/webgpu/attention/write.h"

#include <algorithm>
#include <bit>

#include "common/text.h"
#include "formats/key_gains.h"
#include "ops/strided.h"

namespace longfold::webgpu {
namespace {

constexpr std::size_t kMaxJobs = 16'384;
constexpr std::size_t kUploadBytes = std::size_t{16} << 20;
constexpr std::int64_t kWorkPerElement = 200;

/// As in lib/page_writing.wgsl.
struct ValueCheck {
  std::array<std::uint32_t, 3> strides{};
  std::uint32_t pieces = 0;
  std::uint32_t word_shift = 0;
  std::uint32_t mask = 0;
  std::uint32_t margin = 0;
  std::uint32_t unused = 0;
};

struct Params {
  std::array<std::uint32_t, 3> strides;
  std::uint32_t range;
  ValueCheck values;
  std::uint32_t head_words, jobs;
  RotationTables rotation;
};

/// The largest number of `dtype` within `range`, which is at least that of f16.
std::uint32_t range_bits(DType dtype, float range) {
  constexpr std::uint32_t kLargestF16 = 0x7BFF;
  return dtype == DType::kF16 ? kLargestF16 : std::bit_cast<std::uint32_t>(range) >> (dtype == DType::kBF16 ? 16 : 0);
}

/// Whether each two dimensions of [tokens, heads, dim] lie in one word.
bool is_paired(const Operand& operand, DType dtype) {
  const auto is_even = [](std::uint32_t elements) { return elements % 2 == 0; };
  return size_of(dtype) == 2 && operand.strides[2] == 1 && is_even(operand.strides[0] | operand.strides[1]) &&
         std::ranges::all_of(operand.starts, is_even);
}

ValueCheck check_of(const Tensor& values, const Operand& placed, float range) {
  const bool is_f32 = values.dtype() == DType::kF32;
  const std::uint32_t elements = is_paired(placed, values.dtype()) ? 2 : 1;
  const std::uint32_t each_element = elements == 2 ? 0x10001 : 1;
  const std::uint32_t magnitude = is_f32 ? 0x7FFFFFFF : 0x7FFF;
  return {.strides = {placed.strides[0], placed.strides[1], placed.strides[2] * elements},
          .pieces = word(values.shape()[2]) / elements,
          .word_shift = word(!is_f32),
          .mask = magnitude * each_element,
          .margin = (magnitude - range_bits(values.dtype(), range)) * each_element};
}

/// The encoder's tokens must fit 16 KiB of workgroup memory, beside its mean and the results of its search.
int quads_at_once(int dim) { return static_cast<int>(std::min(std::bit_floor(unsigned{core::kMaxDim} / dim), 4U)); }

Shader compose(const core::SideFormat& format, DType source_dtype, bool source_is_pages, bool source_is_paired,
               std::size_t slabs) {
  Shader shader(format.is_quantized() ? "ops/encode.wgsl" : "ops/store.wgsl", 1, 1);
  shader.bind_slabs(slabs, true)
      .include("lib/page_writing.wgsl")
      .include("lib/exact_page.wgsl")
      .define("DIM", format.dim)
      .define("DTYPE", format.dtype)
      .define("IS_KEYS", format.side == core::Side::kKeys)
      .define("SOURCE_DTYPE", source_dtype)
      .define("SOURCE_IS_PAGES", source_is_pages)
      .define("SOURCE_IS_PAIRED", source_is_paired);
  if (!format.is_quantized()) return shader;
  shader.include("encoder/search.wgsl")
      .include("lib/rotation.wgsl")
      .define_quantizer("", format, 4)
      .define("QUADS", quads_at_once(format.dim));
  if (format.side == core::Side::kValues) return shader.include("encoder/no_survey.wgsl");
  return shader.include("encoder/key_survey.wgsl")
      .include("encoder/choose_gains.wgsl")
      .define_gains("", format, 4)
      .define("WIDEST_SPREAD", core::kWidestSpread)
      .define("RANK_OF_LEVEL", core::rank_of_level(format.dim))
      .define("MOST_COUNTED_RATIO", core::kMostCountedRatio)
      .define("LARGE_RATIO", core::kLargeRatio)
      .define("LEAST_EXCESS", core::least_excess(format.gain_table().step))
      .define("SMALL_RATIO", core::kSmallRatio)
      .define("OUTLIER_RATIO", core::kOutlierRatio)
      .define("HUGE_ELEMENT", core::kHugeElement)
      .define("MEAN_ROUNDING", core::kMeanRounding)
      .define("OUTLIER_DISTANCE", core::kOutlierDistance);
}

/// The jobs of one dispatch.
struct JobSet {
  SlabList targets;
  SlabList sources;
  std::vector<core::WriteJob> jobs{};
  std::int64_t tokens = 0;
};

/// As few sets as bind all the slabs, with at most `most_tokens` in each.
std::vector<JobSet> divide(std::span<const core::WriteJob> jobs, std::size_t slabs, std::int64_t most_tokens) {
  std::vector<JobSet> sets;
  for (const core::WriteJob& job : jobs) {
    const auto suits = std::find_if(sets.rbegin(), sets.rend(), [&](const JobSet& set) {
      return set.jobs.size() < kMaxJobs && set.tokens + job.count <= most_tokens &&
             set.targets.can_take(job.target.buffer) && set.sources.can_take(job.source_page.buffer);
    });
    JobSet& set = suits != sets.rend() ? *suits : sets.emplace_back(JobSet{SlabList(slabs), SlabList(slabs)});
    set.targets.take(job.target.buffer);
    set.sources.take(job.source_page.buffer);
    set.jobs.push_back(job);
    set.tokens += job.count;
  }
  return sets;
}

}  // namespace

std::int64_t work_per_token(const core::SideFormat& format, int heads) { return kWorkPerElement * heads * format.dim; }

void dispatch_write(Context& context, const core::WriteCall& call, const WriteJobs& jobs) {
  const core::SideFormat& format = call.format;
  const bool from_pages = call.source == nullptr;
  const DType source_dtype = from_pages ? format.dtype : call.source->dtype();
  const bool paired = from_pages ? size_of(source_dtype) == 2 : is_paired(jobs.source, source_dtype);
  const Pipeline& pipeline = context.pipelines.get(ShaderKey("write", format, source_dtype, from_pages, paired), [&] {
    return compose(format, source_dtype, from_pages, paired, context.gpu.capabilities().slabs_per_dispatch);
  });
  const Operand values = place_input(context, call.values != nullptr ? Views{*call.values} : Views());
  Params params{jobs.source.three_strides(),
                range_bits(source_dtype, call.range),
                call.values != nullptr ? check_of(*call.values, values, call.value_range) : ValueCheck(),
                word(head_stride(format) / 4),
                jobs.first,
                jobs.rotation};
  if (from_pages)
    params.strides[1] = word(call.source_head_stride.value_or(head_bytes(format.exact())) / size_of(source_dtype));
  WGPUBuffer flag =
      call.fault_flag != nullptr ? handle_of(call.fault_flag) : context.stream.reserve(context.unused_result, 4);
  context.stream.dispatch(params,
                          {pipeline, {values.buffer, flag}, {word(call.heads), jobs.count}, jobs.slabs, jobs.tables});
}

void write(Context& context, const core::WriteCall& call) {
  const Capabilities& device = context.gpu.capabilities();
  const core::SideFormat& format = call.format;
  const bool from_pages = call.source == nullptr;
  std::int64_t most_tokens = device.work_per_submit / work_per_token(format, call.heads);
  if (!from_pages && !call.source->device()) {
    const std::size_t token_bytes = size_of(call.source->dtype()) * call.heads * format.dim;
    core::require(core::kPageTokens * token_bytes <= device.max_buffer_bytes, "a page of ",
                  name_of(call.source->dtype()), " input takes ", core::kPageTokens * token_bytes,
                  " bytes, but a buffer holds at most ", device.max_buffer_bytes);
    most_tokens =
        std::min(most_tokens, static_cast<std::int64_t>(std::min(kUploadBytes, device.max_buffer_bytes) / token_bytes));
  }

  for (JobSet& set : divide(call.jobs, device.slabs_per_dispatch, most_tokens)) {
    Operand source;
    if (from_pages) {
      for (const core::WriteJob& job : set.jobs)
        source.starts.push_back(word(job.source_page.offset / size_of(format.dtype)));
    } else {
      std::vector<Tensor> views;
      views.reserve(set.jobs.size());
      for (const core::WriteJob& job : set.jobs)
        views.push_back(core::slice(*call.source, job.source_token, job.count));
      source = place_input(context, views);
    }
    std::vector<TableEntry> entries;
    for (std::size_t index = 0; index < set.jobs.size(); ++index) {
      const core::WriteJob& job = set.jobs[index];
      const std::int64_t values =
          call.values != nullptr ? call.values->buffer_offset() + job.source_token * call.values->strides()[0] : 0;
      const std::uint32_t slabs = set.targets.take(job.target.buffer) | set.sources.take(job.source_page.buffer) << 8;
      entries.push_back(to_entry(job.target.offset / 4, source.starts[index], values, slabs));
      entries.push_back(to_entry(job.slot, job.count, job.count, 0));
    }
    Tables tables = context.stream.begin_dispatch(entries.size() + RotationTables::kMaxEntries,
                                                  set.tokens * work_per_token(format, call.heads));
    dispatch_write(context, call,
                   {nullptr,
                    tables.add(entries),
                    set.jobs.size(),
                    {tables, format},
                    source,
                    {from_pages ? handles_of(set.sources) : std::vector{source.buffer}, handles_of(set.targets)}});
  }
}

}  // namespace longfold::webgpu
