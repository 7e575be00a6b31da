#include "ops/validation.h"

#include <cmath>

#include "common/text.h"
#include "ops/backend.h"
#include "ops/strided.h"

namespace longfold::core {

namespace {

constexpr float kLargestLogit = 1e29F;  ///< Kernels keep larger magnitudes for hidden keys.

void require_valid_logits(std::string_view operation, std::span<const float> logits) {
  for (const float logit : logits) {
    require(logit <= kLargestLogit, operation, ": sink_logits holds ", logit,
            "; a logit must be finite or -inf, and at most ", kLargestLogit);
  }
}

}  // namespace

void require_float(std::string_view operation, std::string_view argument, const Tensor& tensor) {
  require(is_float(tensor.dtype()), operation, ": ", argument, " must be f32, f16 or bf16, not ",
          name_of(tensor.dtype()));
}

void require_reachable(std::string_view operation, std::string_view argument, const Tensor& tensor,
                       const Device& device) {
  require(!tensor.device() || tensor.device()->backend() == device.backend(), operation, ": ", argument,
          " lies on another device than ", device.info().id, ", which does the work");
}

void require_storable(std::string_view operation, std::string_view argument, const Tensor& tensor,
                      const SideFormat& side, Format format) {
  if (tensor.device()) return;
  const std::optional<Element> element = find_out_of_range(tensor, side.range());
  if (!element) return;
  const std::string where = text(operation, ": ", argument, element->index, " is ");
  require(!std::isnan(element->value), where, "NaN, and only finite values can be stored");
  require(!std::isinf(element->value), where, element->value, ", and only finite values can be stored");
  std::string limit = text("the range of ", name_of(format));
  std::string remedy;
  if (side.dtype == DType::kF16) {
    if (side.is_quantized()) limit += " with exact tokens in f16";
    remedy = side.is_quantized() ? "; use dtype bf16" : "; use the format bf16";
  }
  throw InvalidArgument(text(where, element->value, ", beyond ", limit, ", which is +-", side.range(), remedy));
}

void require_valid_scores(std::string_view operation, const ScoreOptions& options, std::int64_t heads) {
  const float scale = options.scale.value_or(1);
  const float softcap = options.softcap.value_or(1);
  require(std::isfinite(scale), operation, ": scale must be finite, not ", scale);
  require(std::isnormal(softcap) && softcap > 0 && softcap <= kLargestLogit, operation,
          ": softcap must be positive and finite, at most ", kLargestLogit, ", not ", softcap);
  require(options.sink_logits.empty() || std::ssize(options.sink_logits) == heads, operation, ": sink_logits has ",
          options.sink_logits.size(), " entries for ", heads, " query heads");
  require_valid_logits(operation, options.sink_logits);
  if (!options.sinks) return;
  require(options.sink_logits.empty(), operation, ": give either sink_logits or sinks, not both");
  require_float(operation, "sink_logits", *options.sinks);
  require(options.sinks->shape() == Shape{heads}, operation, ": sink_logits has the shape ", options.sinks->shape(),
          " for ", heads, " query heads");
}

Sinks::Sinks(std::string_view operation, const ScoreOptions& options, const Device& device)
    : on_host(options.sink_logits) {
  if (!options.sinks) return;
  const std::optional<Device>& home = options.sinks->device();
  if (home && home->backend() == device.backend() && device.info().backend == "cuda") {
    on_device = &*options.sinks;
    return;
  }
  on_host = floats_of(options.sinks->to_host());
  require_valid_logits(operation, on_host);
}

}  // namespace longfold::core
