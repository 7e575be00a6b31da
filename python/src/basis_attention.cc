#include "basis_attention.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <utility>

#include "arrays.h"
#include "longfold/basis_attention.h"
#include "scores.h"

namespace nb = nanobind;

namespace longfold::python {
namespace {

using Index = nb::ndarray<const std::int64_t, nb::shape<-1, 3>, nb::device::cpu>;

}  // namespace

void bind_basis_attention(nb::module_& module) {
  module.def("basis_attention", [](const nb::dict& arrays, const Index& index, const ScoreTuple& scores,
                                   std::optional<Rope> rope, std::optional<std::int64_t> query_position, bool causal,
                                   std::optional<std::int64_t> window, std::optional<Device> device) {
    std::deque<Argument> arguments;
    const auto take = [&](const char* name) { return *arguments.emplace_back(name, arrays[name]); };
    const auto optional = [&](const char* name) {
      return arrays.contains(name) ? std::optional(take(name)) : std::nullopt;
    };
    const Tensor queries = take("q");
    const BasisVectors keys{take("k_basis"), take("k_residuals"), optional("k_scales")};
    const BasisVectors values{take("v_basis"), take("v_residuals"), optional("v_scales")};
    const nb::gil_scoped_release release;
    std::vector<BasisToken> tokens(index.shape(0));
    for (std::size_t i = 0; i < tokens.size(); ++i) tokens[i] = {index(i, 0), index(i, 1), index(i, 2)};
    const auto [out, lse] =
        basis_attention(queries, keys, values, tokens,
                        {to_options(scores), std::move(rope), query_position, causal, window, std::move(device)});
    return std::tuple(out, lse);
  });
}

}  // namespace longfold::python
