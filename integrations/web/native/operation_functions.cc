// The stateless operations, for src/operations.ts and src/paged.ts.
#include <array>

#include "arguments.h"
#include "longfold/basis_attention.h"
#include "longfold/delta_rule.h"
#include "ops/backend.h"

namespace longfold::web {
namespace {

val attend_dense(Arguments& arguments) {
  const Device& device = arguments["device"].object<Device>();
  AttentionOptions options;
  options.device = device;
  arguments.read_scores(options);
  arguments["layout"].set(options.layout);
  arguments["causal"].set(options.causal);
  arguments["window"].set(options.window);
  arguments["kvLengths"].set(options.kv_lengths);
  options.mask = arguments["mask"].optional_tensor(device);
  options.q_bias = arguments["qBias"].optional_tensor(device);
  options.k_bias = arguments["kBias"].optional_tensor(device);
  options.v_bias = arguments["vBias"].optional_tensor(device);
  options.k_scale = arguments["kScale"].optional_tensor(device);
  options.v_scale = arguments["vScale"].optional_tensor(device);
  const std::array qkv{arguments["q"].on(device), arguments["k"].tensor(device), arguments["v"].tensor(device)};
  arguments.refuse_others();
  return to_js(attention(qkv[0], qkv[1], qkv[2], options), options.return_lse);
}

val merge_parts(Arguments& arguments) {
  const Device& device = arguments["device"].object<Device>();
  const std::vector<Value> outs = arguments["outs"].entries();
  const std::vector<Value> lses = arguments["lses"].entries();
  core::require(outs.size() == lses.size(), "merge: there are ", outs.size(), " outs and ", lses.size(), " lses");
  std::vector<Attention> parts;
  parts.reserve(outs.size());
  for (std::size_t i = 0; i < outs.size(); ++i) parts.push_back({outs[i].on(device), lses[i].on(device)});
  arguments.refuse_others();
  return to_js(merge(parts, device), true);
}

val attend_over_basis(Arguments& arguments) {
  const Device& device = arguments["device"].object<Device>();
  BasisAttentionOptions options;
  options.device = device;
  arguments.read_scores(options);
  arguments["rope"].set(options.rope);
  arguments["queryPosition"].set(options.query_position);
  arguments["causal"].set(options.causal);
  arguments["window"].set(options.window);
  const BasisVectors keys{arguments["kBasis"].tensor(device), arguments["kResiduals"].tensor(device),
                          arguments["kScales"].optional_tensor(device)};
  const BasisVectors values{arguments["vBasis"].tensor(device), arguments["vResiduals"].tensor(device),
                            arguments["vScales"].optional_tensor(device)};
  std::vector<BasisToken> index;
  for (const Value& entry : arguments["index"].entries()) {
    const auto numbers = entry.as<Shape>();
    entry.require(numbers.size() == 3, "must be a basis row, a residual row and a position");
    index.push_back({numbers[0], numbers[1], numbers[2]});
  }
  const Tensor queries = arguments["q"].on(device);
  arguments.refuse_others();
  return to_js(basis_attention(queries, keys, values, index, options), options.return_lse);
}

struct DeltaArguments {
  explicit DeltaArguments(Arguments& arguments)
      : device(arguments["device"].object<Device>()),
        inputs{arguments["q"].on(device),        arguments["k"].tensor(device),
               arguments["v"].tensor(device),    arguments["g"].tensor(device),
               arguments["beta"].tensor(device), arguments["initialState"].optional_tensor(device)} {
    options.device = device;
    arguments["scale"].set(options.scale);
    arguments["useQkL2normInKernel"].set(options.use_qk_l2norm);
    arguments["useBetaSigmoidInKernel"].set(options.use_beta_sigmoid);
    arguments["allowNegEigval"].set(options.allow_neg_eigval);
    arguments["stateVFirst"].set(options.state_v_first);
    arguments["cuSeqlens"].set(options.cu_seqlens);
    const Value a_log = arguments["ALog"];
    const Value dt_bias = arguments["dtBias"];
    if (arguments["useGateInKernel"].optional<bool>().value_or(false)) {
      options.gate = {a_log.tensor(device), dt_bias.optional_tensor(device)};
    }
    for (const Value& given : {a_log, dt_bias})
      given.require(options.gate || !given.is_given(), "needs useGateInKernel");
  }

  const Device& device;
  DeltaInputs inputs;
  DeltaOptions options;
};

val delta_forward(Arguments& arguments) {
  DeltaArguments call(arguments);
  arguments["outputFinalState"].set(call.options.output_final_state);
  arguments.refuse_others();
  const DeltaOutputs outputs = gated_delta_rule(call.inputs, call.options);
  val result = val::object();
  result.set("out", to_js(outputs.out));
  if (outputs.final_state) result.set("finalState", to_js(*outputs.final_state));
  return result;
}

val delta_backward(Arguments& arguments) {
  const DeltaArguments call(arguments);
  const DeltaOutputs upstream{arguments["gradOut"].tensor(call.device),
                              arguments["gradFinalState"].optional_tensor(call.device)};
  arguments.refuse_others();
  DeltaGate gate;
  const DeltaInputs gradients =
      gated_delta_rule_backward(call.inputs, upstream, call.options, call.options.gate ? &gate : nullptr);
  val result = val::object();
  result.set("q", to_js(gradients.q));
  result.set("k", to_js(gradients.k));
  result.set("v", to_js(gradients.v));
  result.set("g", to_js(gradients.g));
  result.set("beta", to_js(gradients.beta));
  if (gradients.initial_state) result.set("initialState", to_js(*gradients.initial_state));
  if (call.options.gate) result.set("ALog", to_js(gate.a_log));
  if (gate.dt_bias) result.set("dtBias", to_js(*gate.dt_bias));
  return result;
}

val allocate(Arguments& arguments) {
  constexpr std::int64_t kAlignment = 256;  // A workspace's. The heap's own is less.
  const Device& device = arguments["device"].object<Device>();
  const auto shape = arguments["shape"].as<Shape>();
  const Tensor layout = Tensor::view(&kAlignment, DType::kU8, shape);
  if (!device.backend()->uses_host_memory()) return keep(Tensor::empty(DType::kU8, shape, device));
  const Tensor memory = Tensor::empty(DType::kU8, {layout.size() + kAlignment});
  const auto address = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(memory.data()));
  return keep(memory.as_strided(shape, layout.strides(), kAlignment - address % kAlignment));
}

val copy_page(Arguments& arguments) {
  const Device& device = arguments["device"].object<Device>();
  const Tensor& pool = arguments["pool"].object<Tensor>();
  const auto place = [&](const Value& given) {
    const auto page = given.as<std::int64_t>();
    given.require(page >= 0 && page < pool.shape().at(0), "is ", page, ", but the pool's shape is ", pool.shape());
    return core::Location{pool.buffer().get(), pool.buffer_offset() + page * pool.strides()[0]};
  };
  const core::Location source = place(arguments["source"]);
  const core::Location target = place(arguments["target"]);
  core::require(pool.strides()[0] % 16 == 0, "copyPage: the pool of ", pool.shape(), " does not hold pages");
  if (source != target) device.backend()->copy(source, target, pool.strides()[0]);
  return val::object();
}

val make_kernels(Arguments& arguments) {
  PagedOptions options{.kv_heads = arguments["kvHeads"].as<int>(), .head_dim = arguments["headDim"].as<int>()};
  options.device = arguments["device"].object<Device>();
  arguments["valueDim"].set(options.value_dim);
  arguments["keys"].set(options.keys);
  arguments["values"].set(options.values);
  arguments["dtype"].set(options.dtype);
  arguments["seed"].set(options.seed);
  arguments.refuse_others();
  return keep(PagedKernels(options));
}

const PagedKernels& kernels_of(Arguments& arguments) { return arguments["kernels"].object<PagedKernels>(); }

/// A typed array would be copied, and what the call writes to it lost.
Tensor lasting(const Value& given, const Device& device) {
  given.require(!given["data"].is_given(), "must be a Pool or a GPU tensor, not a typed array");
  return given.tensor(device);
}

PagedBatch batch_of(Arguments& arguments, const Device& device) {
  const Value given = arguments["batch"];
  given.require(given.is_given(), "is missing");
  Arguments members("batch", given.raw());
  PagedBatch batch{lasting(members["pages"], device), members["blockTable"].on(device), members["lengths"].on(device),
                   members["queryStarts"].on(device)};
  if (const Value pages = members["exactPages"]; pages.is_given()) batch.exact_pages = lasting(pages, device);
  if (const Value slots = members["exactSlots"]; slots.is_given()) batch.exact_slots = slots.on(device);
  members.refuse_others();
  return batch;
}

val store(Arguments& arguments) {
  const PagedKernels& kernels = kernels_of(arguments);
  const Device& device = kernels.device();
  kernels.store(batch_of(arguments, device), arguments["k"].on(device), arguments["v"].on(device));
  return val::object();
}

val encode(Arguments& arguments) {
  const PagedKernels& kernels = kernels_of(arguments);
  kernels.encode(batch_of(arguments, kernels.device()));
  return val::object();
}

/// Returns those of `out` and `lse` that came as typed arrays, for JavaScript to copy there.
val attend_paged(Arguments& arguments) {
  const PagedKernels& kernels = kernels_of(arguments);
  const Device& device = kernels.device();
  PagedAttendOptions options;
  arguments["scale"].set(options.scale);
  arguments["softcap"].set(options.softcap);
  arguments["window"].set(options.window);
  arguments["maxQueries"].set(options.max_queries);
  if (const Value sinks = arguments["sinkLogits"]; sinks.is_given()) options.sinks = sinks.on(device);
  const Value lse = arguments["lse"];
  if (lse.is_given()) options.lse = lse.on(device);
  const Value out = arguments["out"];
  lse.require(!lse.is_given() || lse["data"].is_given() == out["data"].is_given(), "must be of the same kind as out");
  const Tensor filled = out.on(device);
  const PagedBatch batch = batch_of(arguments, device);
  const Tensor queries = arguments["q"].on(device);
  const Tensor workspace = lasting(arguments["workspace"], device);
  arguments.refuse_others();
  kernels.attend(batch, queries, filled, workspace, options);
  val result = val::object();
  if (out["data"].is_given()) result.set("out", to_js(filled));
  if (options.lse && lse["data"].is_given()) result.set("lse", to_js(*options.lse));
  return result;
}

val workspace_bytes(Arguments& arguments) {
  const PagedKernels& kernels = kernels_of(arguments);
  const PagedCapacity capacity{arguments["heads"].as<int>(), arguments["rows"].as<std::int64_t>(),
                               arguments["rowPages"].as<std::int64_t>(), arguments["queries"].as<std::int64_t>()};
  arguments.refuse_others();
  return val(kernels.workspace_bytes(capacity));
}

}  // namespace

std::vector<Function> operation_functions() {
  return {
      {"attention", attend_dense},
      {"merge", merge_parts},
      {"basisAttention", attend_over_basis},
      {"gatedDeltaRule", delta_forward},
      {"gatedDeltaRuleBackward", delta_backward},
      {"Pool", allocate},
      {"copyPage", copy_page},
      {"PagedKernels", make_kernels},
      {"store", store},
      {"encode", encode},
      {"PagedKernels.attend", attend_paged},
      {"workspaceBytes", workspace_bytes},
      {"headBytes", [](Arguments& given) { return val(kernels_of(given).head_bytes()); }},
      {"exactHeadBytes", [](Arguments& given) { return val(kernels_of(given).exact_head_bytes()); }},
  };
}

}  // namespace longfold::web
