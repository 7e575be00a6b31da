// The package's tuple of score options.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <exception>

#include "arrays.h"
#include "longfold/attention.h"

namespace longfold::python {

/// A list of sink logits, or a CUDA tensor of PyTorch's that the call's arguments keep alive.
struct SinkLogits {
  std::vector<float> list;
  std::optional<Tensor> tensor;
};

/// The scale, the softcap, the sink logits, and whether to return the log-sum-exps.
using ScoreTuple = std::tuple<std::optional<float>, std::optional<float>, SinkLogits, bool>;

inline ScoreOptions to_options(const ScoreTuple& scores) {
  const auto& [scale, softcap, sinks, return_lse] = scores;
  return {scale, softcap, sinks.list, return_lse, sinks.tensor};
}

}  // namespace longfold::python

template <>
struct nanobind::detail::type_caster<longfold::python::SinkLogits> {
  NB_TYPE_CASTER(longfold::python::SinkLogits, const_name("object"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept try {
    if (isinstance<list>(source)) return try_cast(source, value.list);
    value.tensor = *longfold::python::Argument("sink_logits", source);
    return true;
  } catch (const std::exception&) {
    return false;
  }
};
