#include "abi.h"

#include <ggml-backend-impl.h>
#include <ggml-cpp.h>
#include <ggml-impl.h>

#include <array>
#include <string_view>

#include "common/text.h"

namespace longfold::ggml {
namespace {

using core::text;
using Difference = std::optional<std::string>;

/// Either may have a suffix, such as "-dirty", and a tree outside git has no commit.
Difference release_difference() {
  const auto stem = [](std::string_view name) { return name.substr(0, name.find('-')); };
  if (stem(ggml_version()) != LONGFOLD_GGML_VERSION) {
    return text("its version is ", ggml_version(), ", not " LONGFOLD_GGML_VERSION);
  }
  const std::string_view commit = stem(ggml_commit());
  const std::string_view own_commit = LONGFOLD_GGML_COMMIT;
  if (commit == "unknown" || own_commit.empty() || own_commit.starts_with(commit)) return std::nullopt;
  return text("its commit is ", commit, ", not ", own_commit.substr(0, commit.size()));
}

Difference numbering_difference() {
  for (const auto& [op, name] : {std::pair(GGML_OP_FLASH_ATTN_EXT, "FLASH_ATTN_EXT"), {GGML_OP_CUSTOM, "CUSTOM"}}) {
    if (std::string_view(ggml_op_name(op)) != name) return text("its operation ", int{op}, " is not ", name);
  }
  const std::array types{std::pair(GGML_TYPE_F32, "f32"), std::pair(GGML_TYPE_F16, "f16"),
                         std::pair(GGML_TYPE_BF16, "bf16"), std::pair(GGML_TYPE_Q8_0, "q8_0"),
                         std::pair(GGML_TYPE_Q4_0, "q4_0")};
  for (const auto& [type, name] : types) {
    if (std::string_view(ggml_type_name(type)) != name) return text("its type ", int{type}, " is not ", name);
  }
  if (ggml_row_size(GGML_TYPE_Q8_0, 32) != 34 || ggml_row_size(GGML_TYPE_Q4_0, 32) != 18) {
    return "its quantized blocks have other sizes";
  }
  return std::nullopt;
}

/// Has ggml make a node, and looks for its parts where the headers say that they are.
Difference tensor_difference() {
  const ggml_context_ptr context(ggml_init({8 * ggml_tensor_overhead(), nullptr, /*no_alloc=*/true}));
  ggml_tensor* first = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, 32);
  ggml_tensor* second = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, 32);
  const ggml_tensor* node = ggml_flash_attn_ext(context.get(), first, second, first, nullptr, 2, 0, 3);
  const bool matches = node->op == GGML_OP_FLASH_ATTN_EXT && node->src[0] == first && node->src[1] == second &&
                       ggml_get_op_params_f32(node, 0) == 2 && ggml_get_op_params_f32(node, 2) == 3 &&
                       static_cast<const char*>(node->name) == ggml_get_name(node);
  return matches ? Difference() : "its tensors have another layout";
}

/// A field that follows a table of functions is where it should be only if the table has the expected length.
Difference interface_difference() {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr) return "it has loaded no CPU back end";
  ggml_backend_reg_t registration = ggml_backend_dev_backend_reg(cpu);
  if (registration->api_version != GGML_BACKEND_API_VERSION) {
    return text("its back-end API is ", registration->api_version, ", not ", GGML_BACKEND_API_VERSION);
  }
  const ggml_backend_ptr backend(ggml_backend_dev_init(cpu, nullptr));
  if (cpu->reg != registration || !backend || backend->device != cpu) return "its back ends have another layout";
  return std::nullopt;
}

}  // namespace

Difference abi_difference() {
  for (const auto check : {release_difference, numbering_difference, tensor_difference, interface_difference}) {
    if (Difference difference = check()) return difference;
  }
  return std::nullopt;
}

}  // namespace longfold::ggml
