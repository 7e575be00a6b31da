// What ggml loads. llama.cpp turns flash attention off, under `-fa auto`, if a layer's attention is scheduled on
// another device than its weights. So the scheduler is given no new device: the CPU device's back ends are made to
// compute their graphs through `compute_with_longfold`, and keep their threads, their settings and every other
// operation.
#include <ggml-backend-impl.h>

#include <atomic>
#include <string_view>

#include "abi.h"
#include "attention.h"
#include "graph.h"

namespace longfold::ggml {
namespace {

constexpr const char* kName = "Longfold";
constexpr const char* kSetUseReference = "ggml_backend_cpu_set_use_ref";

/// ggml's CPU device, and its functions as they were.
struct Cpu {
  ggml_backend_dev_t device;
  ggml_backend_device_i device_functions;
  ggml_backend_reg_i registration_functions;
  std::atomic<GraphCompute> compute;

  void* address_of(const char* name) const { return registration_functions.get_proc_address(device->reg, name); }
} cpu;

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
  return compute_with_longfold(cpu.compute, backend, graph);
}

ggml_backend_t start_backend(ggml_backend_dev_t device, const char* parameters) {
  ggml_backend_t backend = cpu.device_functions.init_backend(cpu.device, parameters);
  if (backend == nullptr) return nullptr;
  cpu.compute = backend->iface.graph_compute;
  backend->iface.graph_compute = compute;
  backend->device = device;
  return backend;
}

/// A back end that is asked for ggml's reference code gets nothing else, so that ggml's tests compare us with that.
void set_use_reference(ggml_backend_t backend, bool use) {
  backend->iface.graph_compute = use ? cpu.compute.load() : compute;
  reinterpret_cast<decltype(&set_use_reference)>(cpu.address_of(kSetUseReference))(backend, use);
}

void* find_function(ggml_backend_reg_t /*registration*/, const char* name) {
  void* function = cpu.address_of(name);
  return function != nullptr && std::string_view(name) == kSetUseReference ? reinterpret_cast<void*>(set_use_reference)
                                                                           : function;
}

bool supports(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  if (node->op == GGML_OP_FLASH_ATTN_EXT) return !obstacle(*node);
  return node->op == GGML_OP_NONE || node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE ||
         node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

/// A second device of the CPU's type, which llama.cpp never picks. It supports just what the kernels serve, so that
/// `test-backend-ops -b Longfold` tests and lists exactly that.
ggml_backend_reg_t make_registration() {
  static ggml_backend_reg registration{};
  static ggml_backend_device device = *cpu.device;
  device.reg = &registration;
  device.iface.get_name = [](ggml_backend_dev_t) { return kName; };
  device.iface.get_description = [](ggml_backend_dev_t) { return "Longfold's attention"; };
  device.iface.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props* properties) {
    cpu.device_functions.get_props(cpu.device, properties);
    properties->name = kName;
    properties->description = ggml_backend_dev_description(self);
  };
  device.iface.supports_op = supports;

  registration.api_version = GGML_BACKEND_API_VERSION;
  registration.iface.get_name = [](ggml_backend_reg_t) { return kName; };
  registration.iface.get_device_count = [](ggml_backend_reg_t) { return std::size_t{1}; };
  registration.iface.get_device = [](ggml_backend_reg_t, std::size_t) { return &device; };
  registration.iface.get_proc_address = [](ggml_backend_reg_t, const char* name) {
    return std::string_view(name) == "ggml_backend_set_n_threads" ? cpu.address_of(name) : nullptr;
  };
  return &registration;
}

ggml_backend_reg_t install() {
  if (const std::optional<std::string> difference = abi_difference()) {
    say_once("not loading, since this program's ggml is not the one that the library was built for: " + *difference +
             ". Build the library against this program's checkout of llama.cpp.");
    return nullptr;
  }
  cpu.device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  cpu.device_functions = cpu.device->iface;
  cpu.registration_functions = cpu.device->reg->iface;
  cpu.device->iface.init_backend = start_backend;
  cpu.device->reg->iface.get_proc_address = find_function;
  return make_registration();
}

}  // namespace
}  // namespace longfold::ggml

/// A program may load its back ends more than once.
extern "C" __attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg* const registration = longfold::ggml::install();
  return registration;
}
