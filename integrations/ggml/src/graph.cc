#include "graph.h"

#include <ggml-impl.h>
#include <hwy/cache_control.h>

#include <atomic>
#include <cstdio>
#include <deque>
#include <exception>
#include <mutex>
#include <set>

#include "attention.h"
#include "common/text.h"

namespace longfold::ggml {
namespace {

/// What the nodes of a graph share. ggml's threads finish one node before they start the next.
struct GraphRun {
  NodePlanner& planner;
  std::atomic<bool> has_failed = false;
};

/// While it lives, a node of attention is a custom operation, which ggml calls on each of its own threads.
class Takeover {
 public:
  Takeover(ggml_tensor& node, GraphRun& graph) : node_(node), original_(node), graph_(graph) {
    const ggml_custom_op_params parameters{run_on_thread, GGML_N_TASKS_MAX, this};
    node.op = GGML_OP_CUSTOM;
    ggml_set_op_params(&node, &parameters, sizeof parameters);
  }
  Takeover(const Takeover&) = delete;
  Takeover& operator=(const Takeover&) = delete;
  ~Takeover() {
    node_.op = original_.op;
    ggml_set_op_params(&node_, original_.op_params, sizeof original_.op_params);
  }

 private:
  static void run_on_thread(ggml_tensor* /*node*/, int /*thread*/, int threads, void* self) {
    static_cast<Takeover*>(self)->run(threads);
  }

  /// The first thread to come makes the plan. That takes microseconds, so the others spin.
  void run(int threads) {
    try {
      if (!has_planner_.exchange(true)) plan_ = &graph_.planner.plan(original_, threads);
      while (plan_ == nullptr && !graph_.has_failed) hwy::Pause();
      for (cpu::AttendPlan* plan = plan_; !graph_.has_failed;) {
        const std::int64_t task = next_task_++;
        if (task >= plan->tasks()) break;
        plan->run(task);
      }
    } catch (const std::exception& error) {
      graph_.has_failed = true;
      std::fprintf(stderr, "longfold: attention failed: %s\n", error.what());
    }
  }

  ggml_tensor& node_;
  const ggml_tensor original_;
  GraphRun& graph_;
  std::atomic<bool> has_planner_ = false;
  std::atomic<cpu::AttendPlan*> plan_ = nullptr;
  std::atomic<std::int64_t> next_task_ = 0;
};

}  // namespace

ggml_status compute_with_longfold(GraphCompute compute, ggml_backend_t backend, ggml_cgraph* graph) {
  thread_local NodePlanner planner;
  GraphRun run{planner};
  std::deque<Takeover> takeovers;
  for (ggml_tensor* node : std::span(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph))) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT || ggml_is_empty(node)) continue;
    if (const std::optional<std::string> reason = obstacle(*node)) {
      say_once("leaving attention with " + *reason + " to ggml");
      continue;
    }
    if (takeovers.empty()) {
      say_once(core::text("serving attention over ", ggml_type_name(node->src[1]->type), " keys and ",
                          ggml_type_name(node->src[2]->type), " values, with ", cpu::instruction_set()));
    }
    takeovers.emplace_back(*node, run);
  }
  const ggml_status status = compute(backend, graph);
  return run.has_failed ? GGML_STATUS_FAILED : status;
}

void say_once(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::scoped_lock lock(mutex);
  if (said.insert(message).second) std::fprintf(stderr, "longfold: %s\n", message.c_str());
}

}  // namespace longfold::ggml
