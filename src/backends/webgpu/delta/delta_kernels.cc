#include "backends/webgpu/delta/delta_kernels.h"

#include <algorithm>

#include "common/numbers.h"

namespace longfold::webgpu {
namespace {

constexpr std::size_t kWorkgroupsPerChunk = 8;  ///< For each key head, in pack.wgsl and gradients.wgsl.
constexpr int kProductRows = 64;

/// `Source` in delta/columns.wgsl.
struct Source {
  Source() = default;
  explicit Source(const Operand& states) : strides(states.strides), start(states.start()) {}

  TableEntry strides{};
  std::uint32_t start = kNone;
  std::array<std::uint32_t, 3> unused{};
};

/// `Results` in delta/columns.wgsl.
std::array<TableEntry, 2> describe_results(const core::DeltaCall& call, const Operand& final_states,
                                           const Operand& out) {
  return {to_entry(final_states.start(), static_cast<int>(call.inputs.v.dtype()), out.strides[0], out.strides[1]),
          to_entry(word(call.state_v_first), 0, 0, 0)};
}

/// The params of a kernel that needs nothing but the workspace and the chunks.
struct ChunkParams {
  TableEntry sizes;
  DeltaWorkspace workspace;
  std::uint32_t chunks;
};

Shader delta_shader(std::string_view operation, int reads, int writes) {
  return Shader(operation, reads, writes).include("delta/common.wgsl");
}

Shader round_shader(std::string_view operation, int reads, int writes) {
  return delta_shader(operation, reads, writes).include("delta/workspace.wgsl");
}

std::vector<WGPUBuffer> buffers_of(std::span<const Operand> inputs, std::initializer_list<WGPUBuffer> written) {
  std::vector<WGPUBuffer> buffers(inputs.size());
  std::ranges::transform(inputs, buffers.begin(), &Operand::buffer);
  buffers.insert(buffers.end(), written);
  return buffers;
}

}  // namespace

DeltaKernels::DeltaKernels(Context& context, const core::DeltaCall& call)
    : context_(context),
      call_(call),
      sizes_(to_entry(call.heads(), call.group(), call.key_dim(), call.value_dim())),
      layout_(call, 0, false) {}

std::uint32_t DeltaKernels::column_slices() const { return call_.heads() * layout_.value_quads / 8; }

std::array<TableEntry, 6> DeltaKernels::describe(std::span<const Operand> inputs, DType extra_dtype) const {
  const DeltaInputs& given = call_.inputs;
  const std::array dtypes{given.q.dtype(), given.k.dtype(),    given.v.dtype(),
                          given.g.dtype(), given.beta.dtype(), extra_dtype};
  std::array<TableEntry, 6> described{};
  for (std::size_t i = 0; i < described.size(); ++i) {
    described[i] = inputs[i].strides;
    described[i][3] = static_cast<std::uint32_t>(dtypes[i]);
  }
  return described;
}

void DeltaKernels::step(std::span<const Operand> inputs, std::int64_t sequences, const Operand& out,
                        const Operand& final_states) {
  struct Params {
    TableEntry sizes;
    std::array<TableEntry, 2> results;
    std::array<TableEntry, 6> inputs;
    Source state;
    std::array<std::uint32_t, 6> starts;
    float scale;
    std::uint32_t normalises;
  };
  const std::uint32_t quads = layout_.key_quads / 8;
  const Pipeline& pipeline = context_.pipelines.get(ShaderKey("delta step", quads), [&] {
    return delta_shader("delta/step.wgsl", 6, 2)
        .without_tables()
        .include("delta/inputs.wgsl")
        .include("delta/columns.wgsl")
        .define("QUADS", quads);
  });
  context_.stream.begin_dispatch(0, work(sequences));
  const Params params{sizes_,
                      describe_results(call_, final_states, out),
                      describe(inputs, DType::kF32),
                      Source(inputs[kExtra]),
                      {inputs[kQ].start(), inputs[kK].start(), inputs[kV].start(), out.start(), inputs[kG].start(),
                       inputs[kBeta].start()},
                      call_.scale,
                      word(call_.normalises)};
  context_.stream.dispatch(
      params, {pipeline, buffers_of(inputs, {out.buffer, final_states.buffer}), {column_slices(), word(sequences)}});
}

void DeltaKernels::begin(const Round& round, bool is_backward) {
  round_ = &round;
  chunks_ = chunks_of(round);
  is_backward_ = is_backward;
  layout_ = DeltaWorkspace(call_, static_cast<std::int64_t>(chunks_), is_backward);
  workspace_ = context_.stream.reserve(context_.delta_workspace, layout_.bytes());
}

std::vector<TableEntry> DeltaKernels::list_chunks(std::span<const Operand> tensors) const {
  std::vector<TableEntry> list;
  std::size_t view = 0;
  for (const core::DeltaSequence& piece : *round_) {
    for (std::int64_t token = 0; token < piece.count; token += kChunkTokens) {
      const auto at = [&](std::size_t i) {
        return i < tensors.size() && !tensors[i].starts.empty() ? tensors[i].at(view, token) : kNone;
      };
      list.push_back(to_entry(at(kQ), at(kK), at(kV), std::min(piece.count - token, kChunkTokens)));
      list.push_back(to_entry(at(kG), at(kBeta), at(kExtra), 0));
    }
    if (piece.count > 0) ++view;
  }
  return list;
}

void DeltaKernels::pack(std::span<const Operand> inputs, DType d_out_dtype) {
  struct Params {
    TableEntry sizes;
    DeltaWorkspace workspace;
    std::array<TableEntry, 6> inputs;
    std::uint32_t chunks;
    float scale;
    std::uint32_t normalises;
  };
  if (chunks_ == 0) return;
  const Pipeline& pipeline = context_.pipelines.get(ShaderKey("delta pack"), [] {
    return round_shader("delta/pack.wgsl", 6, 1).include("delta/inputs.wgsl").include("lib/reduce_portable.wgsl");
  });
  Tables tables = context_.stream.begin_dispatch(2 * chunks_);
  const Params params{sizes_,
                      layout_,
                      describe(inputs, d_out_dtype),
                      tables.add(list_chunks(inputs)),
                      call_.scale,
                      word(call_.normalises)};
  context_.stream.dispatch(
      params, {pipeline, buffers_of(inputs, {workspace_}), {call_.key_heads() * kWorkgroupsPerChunk, chunks_}});
}

void DeltaKernels::scan(std::span<const Operand> sources, const Operand& target, const Operand& out) {
  struct Params {
    TableEntry sizes;
    DeltaWorkspace workspace;
    std::array<TableEntry, 2> results;
    std::array<Source, 2> sources;
    std::uint32_t pieces, sequences, last_direction;
    float scale;
  };
  const std::uint32_t quads = layout_.key_quads / 8;
  const Pipeline& pipeline = context_.pipelines.get(ShaderKey("delta scan", quads, is_backward_), [&] {
    return round_shader("delta/scan.wgsl", 2, 3)
        .include("delta/columns.wgsl")
        .define("QUADS", quads)
        .define("BACKWARD", is_backward_);
  });
  std::vector<TableEntry> pieces;
  std::int64_t slot = 0;
  auto out_start = out.starts.begin();
  for (const core::DeltaSequence& piece : *round_) {
    pieces.push_back(to_entry(slot, piece.count, is_backward_ || piece.count == 0 ? 0 : *out_start++, 0));
    slot += core::round_up(piece.count, kChunkTokens);
  }
  Tables tables = context_.stream.begin_dispatch(pieces.size(), work(slot));
  const Params params{sizes_,
                      layout_,
                      describe_results(call_, target, out),
                      {Source(sources.front()), Source(sources.back())},
                      tables.add(pieces),
                      word(pieces.size()),
                      word(sources.size() - 1),
                      call_.scale};
  context_.stream.dispatch(params,
                           {pipeline,
                            {sources.front().buffer, sources.back().buffer, workspace_, out.buffer, target.buffer},
                            {column_slices(), sources.size() * pieces.size()}});
}

void DeltaKernels::products() {
  if (chunks_ == 0) return;
  const std::uint32_t quads = layout_.value_quads / 8;
  const Pipeline& pipeline = context_.pipelines.get(ShaderKey("delta products", quads), [&] {
    return round_shader("delta/products.wgsl", 0, 1).define("QUADS", quads);
  });
  Tables tables = context_.stream.begin_dispatch(2 * chunks_, work(layout_.slots));
  const std::size_t slices = word(call_.heads() * core::ceil_div(call_.key_dim(), kProductRows));
  context_.stream.dispatch(ChunkParams{sizes_, layout_, tables.add(list_chunks({}))},
                           {pipeline, {workspace_}, {slices, chunks_}});
}

void DeltaKernels::gradients(const Results& results) {
  struct Params {
    TableEntry sizes;
    DeltaWorkspace workspace;
    TableEntry strides;
    std::uint32_t chunks, normalises;
    alignas(sizeof(TableEntry)) std::array<std::uint32_t, 4> dtypes;
  };
  if (chunks_ == 0) return;
  const Pipeline& pipeline = context_.pipelines.get(ShaderKey("delta gradients"), [] {
    return round_shader("delta/gradients.wgsl", 0, 4).include("lib/reduce_portable.wgsl");
  });
  Tables tables = context_.stream.begin_dispatch(2 * chunks_);
  const auto dtype_of = [](const Tensor& tensor) { return static_cast<std::uint32_t>(tensor.dtype()); };
  const Params params{sizes_,
                      layout_,
                      {results[kQ].strides[0], results[kQ].strides[1], results[kV].strides[0], results[kV].strides[1]},
                      tables.add(list_chunks(results.operands().first(kG))),
                      word(call_.normalises),
                      {dtype_of(call_.inputs.q), dtype_of(call_.inputs.k), dtype_of(call_.inputs.v)}};
  context_.stream.dispatch(params, {pipeline,
                                    {workspace_, results[kQ].buffer, results[kK].buffer, results[kV].buffer},
                                    {call_.key_heads() * kWorkgroupsPerChunk, chunks_}});
}

void DeltaKernels::gate_gradients(const Results& results) {
  if (chunks_ == 0) return;
  const Pipeline& pipeline = context_.pipelines.get(ShaderKey("delta gate gradients"),
                                                    [] { return round_shader("delta/gate_gradients.wgsl", 1, 2); });
  Tables tables = context_.stream.begin_dispatch(2 * chunks_);
  context_.stream.dispatch(
      ChunkParams{sizes_, layout_, tables.add(list_chunks(results.operands().first(kExtra)))},
      {pipeline, {workspace_, results[kG].buffer, results[kBeta].buffer}, {word(call_.heads()), chunks_}});
}

}  // namespace longfold::webgpu
