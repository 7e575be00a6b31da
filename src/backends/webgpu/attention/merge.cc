// The host side of ops/combine.wgsl.
#include <algorithm>

#include "backends/webgpu/runtime/operands.h"
#include "ops/strided.h"

namespace longfold::webgpu {
namespace {

constexpr std::int64_t kMaxRows = 32'768;

struct Params {
  OutputParams output;
  TableEntry part;
  std::array<std::uint32_t, 2> part_lse;
  std::uint32_t is_first;
  std::uint32_t is_last;
};

void merge_rows(Context& context, const Pipeline& pipeline, const core::MergeCall& call, std::int64_t first,
                std::int64_t rows, WGPUBuffer running) {
  const auto views = [&](const Tensor& tensor) { return std::vector{core::slice(tensor, first, rows)}; };
  AttentionResults results(context, views(call.result.out), views(call.result.lse));
  const std::array tile{to_entry(0, 0, rows, 0), to_entry(results.out().starts[0], results.lse().starts[0], 0, 0)};
  for (const Attention& part : call.parts) {
    const Operand lse = place_input(context, views(part.lse), &context.queries);
    const Operand out = place_input(context, views(part.out));
    Tables tables = context.stream.begin_dispatch(tile.size(), rows * part.out.shape()[1]);
    const Params params{{.tiles = tables.add(tile),
                         .strides = {results.out().strides[0], 0},
                         .lse_strides = {results.lse().strides[0], 0},
                         .dim = word(part.out.shape()[1])},
                        to_entry(out.starts[0], out.strides[0], out.strides[1], static_cast<int>(part.out.dtype())),
                        {lse.starts[0], lse.strides[0]},
                        word(&part == &call.parts.front()),
                        word(&part == &call.parts.back())};
    context.stream.dispatch(
        params,
        {pipeline, {out.buffer, lse.buffer, running, results.out().buffer, results.lse().buffer}, {1, word(rows)}});
  }
  results.fetch();
}

}  // namespace

void merge(Context& context, const core::MergeCall& call) {
  const Tensor& out = call.result.out;
  const Pipeline& pipeline = context.pipelines.get(ShaderKey("combine", out.dtype()), [&] {
    return Shader("ops/combine.wgsl", 2, 3).include("lib/output.wgsl").define("OUTPUT_DTYPE", out.dtype());
  });
  const std::int64_t total = out.shape()[0];
  const std::int64_t row_bytes = 32 * core::ceil_div(out.shape()[1], 4);
  const std::int64_t batch =
      std::min({total, kMaxRows, static_cast<std::int64_t>(context.gpu.capabilities().max_buffer_bytes) / row_bytes});
  WGPUBuffer running = context.stream.reserve(context.exact_partials, batch * row_bytes);
  for (std::int64_t first = 0; first < total; first += batch) {
    merge_rows(context, pipeline, call, first, std::min(batch, total - first), running);
  }
}

}  // namespace longfold::webgpu
