// The host side of ops/store.wgsl and ops/encode.wgsl.
#include <algorithm>
#include <bit>

#include "core/text.h"
#include "webgpu/context.h"

namespace longfold::webgpu {
namespace {

constexpr std::size_t kMaxJobs = 16'384;
constexpr std::size_t kUploadBytes = std::size_t{16} << 20;
constexpr std::int64_t kWorkPerElement = 200;

struct Params {
  std::uint32_t jobs;
  std::uint32_t heads;
  float range;
  RotationTables rotation;
};

/// The encoder's tokens must fit 16 KiB of workgroup memory, beside its mean and the results of its search.
int quads_at_once(int dim) { return static_cast<int>(std::min(std::bit_floor(unsigned{core::kMaxDim} / dim), 4U)); }

Shader compose(const core::SideFormat& format, DType source_dtype, bool source_is_pages) {
  Shader shader(format.is_quantized() ? "ops/encode.wgsl" : "ops/store.wgsl", 1, 2);
  shader.include("lib/page_writing.wgsl")
      .define("DIM", format.dim)
      .define("DTYPE", format.dtype)
      .define("IS_KEYS", format.side == core::Side::kKeys)
      .define("SOURCE_DTYPE", source_dtype)
      .define("SOURCE_IS_PAGES", source_is_pages);
  if (format.is_quantized()) {
    shader.include("lib/rotation.wgsl")
        .define_quantizer("", format, 4)
        .define("QUADS", quads_at_once(format.dim))
        .define("OUTLIER_DISTANCE", core::kOutlierDistance);
  }
  return shader;
}

}  // namespace

void write(Context& context, const core::WriteCall& call) {
  const core::SideFormat& format = call.format;
  const bool from_pages = call.source == nullptr;
  const DType source_dtype = from_pages ? format.dtype : call.source->dtype();
  const Pipeline& pipeline = context.pipelines.get(ShaderKey("write", format, source_dtype, from_pages),
                                                   [&] { return compose(format, source_dtype, from_pages); });
  WGPUBuffer flag =
      call.fault_flag != nullptr ? handle_of(call.fault_flag) : context.stream.reserve(context.unread_flag, 4);

  const std::size_t token_elements = std::size_t{1} * call.heads * format.dim;
  const std::size_t page_elements = core::kPageTokens * token_elements;
  std::size_t most_jobs =
      std::min<std::size_t>(kMaxJobs, context.stream.work_per_submit() / kWorkPerElement / page_elements);
  if (!from_pages && !call.source->device()) {
    const std::size_t limit = context.gpu.capabilities().max_buffer_bytes;
    const std::size_t page_bytes = page_elements * size_of(source_dtype);
    core::require(page_bytes <= limit, "a page of ", name_of(source_dtype), " input takes ", page_bytes,
                  " bytes, but a buffer holds at most ", limit);
    most_jobs = std::min(most_jobs, std::min(kUploadBytes, limit) / page_bytes);
  }

  for (std::span<const core::WriteJob> jobs = call.jobs; !jobs.empty();) {
    const core::WriteJob& first = jobs.front();
    std::size_t count = 1;
    while (count < std::min(jobs.size(), most_jobs) && jobs[count].target.buffer == first.target.buffer &&
           jobs[count].source_page.buffer == first.source_page.buffer) {
      ++count;
    }
    const std::int64_t tokens = jobs[count - 1].source_token + jobs[count - 1].count - first.source_token;
    const Place source = from_pages ? Place{handle_of(first.source_page.buffer), 0}
                                    : place_rows(context, *call.source, first.source_token, tokens);
    std::vector<TableEntry> entries;
    for (const core::WriteJob& job : jobs.first(count)) {
      const std::size_t source_element = (source.offset + job.source_page.offset) / size_of(source_dtype) +
                                         (job.source_token - first.source_token) * token_elements;
      entries.push_back(to_entry(job.target.offset / 4, job.slot, job.count, source_element));
    }

    Tables tables = context.stream.begin_dispatch(count + RotationTables::kMaxEntries);
    const Params params{tables.add(entries), static_cast<std::uint32_t>(call.heads), format.range(), {tables, format}};
    context.stream.dispatch(params, {pipeline,
                                     {source.buffer, handle_of(first.target.buffer), flag},
                                     {static_cast<std::size_t>(call.heads), count},
                                     static_cast<std::int64_t>(count * page_elements) * kWorkPerElement});
    jobs = jobs.subspan(count);
  }
}

}  // namespace longfold::webgpu
