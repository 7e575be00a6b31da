// Argument checks that more than one public call makes.
#pragma once

#include <string_view>
#include <vector>

#include "formats/format.h"
#include "longfold/attention.h"

namespace longfold::core {

void require_float(std::string_view operation, std::string_view argument, const Tensor& tensor);

/// Host memory suits every device; a GPU tensor only its own.
void require_reachable(std::string_view operation, std::string_view argument, const Tensor& tensor,
                       const Device& device);

/// Refuses a host tensor with an element that `side`, made from `format`, cannot hold.
void require_storable(std::string_view operation, std::string_view argument, const Tensor& tensor,
                      const SideFormat& side, Format format);

void require_valid_scores(std::string_view operation, const ScoreOptions& options, std::int64_t heads);

/// The sink logits of valid options, as an `AttendCall` for `device` takes them.
struct Sinks {
  Sinks(std::string_view operation, const ScoreOptions& options, const Device& device);

  std::vector<float> on_host;
  const Tensor* on_device = nullptr;
};

}  // namespace longfold::core
