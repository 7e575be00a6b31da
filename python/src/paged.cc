#include "paged.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "arrays.h"
#include "longfold/paged.h"

namespace nb = nanobind;

namespace longfold::python {
namespace {

/// An `Argument`, or None.
class OptionalArgument {
 public:
  OptionalArgument(const char* name, nb::handle object) {
    if (!object.is_none()) argument_.emplace(name, object);
  }

  std::optional<Tensor> operator*() const { return argument_ ? std::optional(**argument_) : std::nullopt; }

 private:
  std::optional<Argument> argument_;
};

/// The members of a `PagedBatch`, from a tuple in their order. The views last as long as this does.
class BatchArgument {
 public:
  explicit BatchArgument(const nb::tuple& members)
      : pages_("pages", members[0]),
        block_table_("block_table", members[1]),
        lengths_("lengths", members[2]),
        query_starts_("query_starts", members[3]),
        exact_pages_("exact_pages", members[4]),
        exact_slots_("exact_slots", members[5]) {}

  PagedBatch operator*() const {
    return {*pages_, *block_table_, *lengths_, *query_starts_, *exact_pages_, *exact_slots_};
  }

 private:
  Argument pages_;
  Argument block_table_;
  Argument lengths_;
  Argument query_starts_;
  OptionalArgument exact_pages_;
  OptionalArgument exact_slots_;
};

void store(const PagedKernels& kernels, const nb::tuple& members, nb::handle k, nb::handle v) {
  const BatchArgument batch(members);
  const Argument keys("k", k);
  const Argument values("v", v);
  const nb::gil_scoped_release release;
  kernels.store(*batch, *keys, *values);
}

void encode(const PagedKernels& kernels, const nb::tuple& members) {
  const BatchArgument batch(members);
  const nb::gil_scoped_release release;
  kernels.encode(*batch);
}

/// `arrays` are q, out, workspace, sink_logits and lse.
void attend(const PagedKernels& kernels, const nb::tuple& members, const nb::tuple& arrays, std::optional<float> scale,
            std::optional<float> softcap, std::optional<std::int64_t> window, std::optional<std::int64_t> max_queries,
            bool reuse_plan) {
  const BatchArgument batch(members);
  const Argument queries("q", arrays[0]);
  const Argument out("out", arrays[1]);
  const Argument workspace("workspace", arrays[2]);
  const OptionalArgument sinks("sink_logits", arrays[3]);
  const OptionalArgument lse("lse", arrays[4]);
  const nb::gil_scoped_release release;
  kernels.attend(*batch, *queries, *out, *workspace, {scale, softcap, window, *sinks, *lse, max_queries, reuse_plan});
}

}  // namespace

void bind_paged(nb::module_& module) {
  nb::class_<PagedKernels>(module, "PagedKernels")
      .def("__init__",
           [](PagedKernels* self, int kv_heads, int head_dim, std::optional<int> value_dim, std::string_view keys,
              std::string_view values, std::string_view dtype, std::uint64_t seed, const Device& device) {
             new (self) PagedKernels({kv_heads, head_dim, value_dim, parse_format(keys), parse_format(values),
                                      parse_dtype(dtype), seed, device});
           })
      .def_prop_ro("head_bytes", &PagedKernels::head_bytes)
      .def_prop_ro("exact_head_bytes", &PagedKernels::exact_head_bytes)
      .def("workspace_bytes",
           [](const PagedKernels& kernels, int heads, std::int64_t rows, std::int64_t row_pages, std::int64_t queries,
              std::optional<std::int64_t> prefill_tokens) {
             return kernels.workspace_bytes({heads, rows, row_pages, queries, prefill_tokens});
           })
      .def("kernel", [](const PagedKernels& kernels, int heads, std::int64_t queries,
                        std::string_view dtype) { return kernels.kernel(heads, queries, parse_dtype(dtype)); })
      .def("store", &store)
      .def("encode", &encode)
      .def("attend", &attend);
}

}  // namespace longfold::python
