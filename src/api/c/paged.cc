// The paged operations for C.
#include "longfold/paged.h"

#include "api/c/boundary.h"

using namespace longfold;
using namespace longfold::c;

struct longfold_paged_kernels {  // NOLINT(readability-identifier-naming): the C header names it.
  PagedKernels value;
};

namespace {

PagedBatch batch_of(const longfold_paged_batch* given_batch) {
  const auto batch = options_or(given(given_batch, "batch"), {});
  return {given(batch.pages, "pages")->value,     given(batch.block_table, "block_table")->value,
          given(batch.lengths, "lengths")->value, given(batch.query_starts, "query_starts")->value,
          value_if_given(batch.exact_pages),      value_if_given(batch.exact_slots)};
}

}  // namespace

longfold_status longfold_paged_create(const longfold_paged_options* options, longfold_paged_kernels** kernels) {
  return guarded([&] {
    given(kernels, "kernels");
    const auto chosen = options_or(given(options, "options"), {});
    *kernels = new longfold_paged_kernels{
        PagedKernels({chosen.kv_heads, chosen.head_dim, unless_zero(chosen.value_dim),
                      parse_format(given(chosen.keys, "keys")), parse_format(given(chosen.values, "values")),
                      dtype_of(chosen.dtype), chosen.seed, value_if_given(chosen.device)})};
  });
}

void longfold_paged_free(longfold_paged_kernels* kernels) { delete kernels; }

longfold_status longfold_paged_head_bytes(const longfold_paged_kernels* kernels, size_t* bytes, size_t* exact_bytes) {
  return guarded([&] {
    const PagedKernels& asked = given(kernels, "kernels")->value;
    if (bytes != nullptr) *bytes = asked.head_bytes();
    if (exact_bytes != nullptr) *exact_bytes = asked.exact_head_bytes();
  });
}

longfold_status longfold_paged_workspace_bytes(const longfold_paged_kernels* kernels,
                                               const longfold_paged_capacity* capacity, size_t* bytes) {
  return guarded([&] {
    const auto chosen = options_or(given(capacity, "capacity"), {});
    PagedCapacity native{chosen.heads, chosen.rows, chosen.row_pages, chosen.queries};
    if (chosen.prefill_tokens != -1) native.prefill_tokens = chosen.prefill_tokens;
    *given(bytes, "bytes") = given(kernels, "kernels")->value.workspace_bytes(native);
  });
}

longfold_status longfold_paged_kernel(const longfold_paged_kernels* kernels, int32_t heads, int64_t queries,
                                      longfold_dtype dtype, char* name, size_t size) {
  return guarded([&] {
    const std::string_view found = given(kernels, "kernels")->value.kernel(heads, queries, dtype_of(dtype));
    core::require(size > found.size(), "longfold_paged_kernel: the name takes ", found.size() + 1, " bytes, not ",
                  size);
    *std::ranges::copy(found, given(name, "name")).out = '\0';
  });
}

longfold_status longfold_paged_store(const longfold_paged_kernels* kernels, const longfold_paged_batch* batch,
                                     const longfold_tensor* keys, const longfold_tensor* values) {
  return guarded([&] {
    given(kernels, "kernels")->value.store(batch_of(batch), given(keys, "keys")->value, given(values, "values")->value);
  });
}

longfold_status longfold_paged_encode(const longfold_paged_kernels* kernels, const longfold_paged_batch* batch) {
  return guarded([&] { given(kernels, "kernels")->value.encode(batch_of(batch)); });
}

longfold_status longfold_paged_attend(const longfold_paged_kernels* kernels, const longfold_paged_batch* batch,
                                      const longfold_tensor* queries, const longfold_tensor* out,
                                      const longfold_tensor* workspace, const longfold_paged_attend_options* options) {
  return guarded([&] {
    const auto chosen = options_or<longfold_paged_attend_options>(options, LONGFOLD_PAGED_ATTEND_OPTIONS_INIT);
    given(kernels, "kernels")
        ->value.attend(batch_of(batch), given(queries, "queries")->value, given(out, "out")->value,
                       given(workspace, "workspace")->value,
                       {unless_zero(chosen.scale), unless_zero(chosen.softcap), unless_zero(chosen.window),
                        value_if_given(chosen.sinks), value_if_given(chosen.lse), unless_zero(chosen.max_queries),
                        chosen.reuse_plan != 0});
  });
}
