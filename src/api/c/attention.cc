// Attention for C, over a cache and without one.
#include "api/c/boundary.h"

using namespace longfold;
using namespace longfold::c;

namespace {

ScoreOptions scores_of(const longfold_score_options* given_options, longfold_tensor** lse) {
  const auto options = options_or<longfold_score_options>(given_options, LONGFOLD_SCORE_OPTIONS_INIT);
  return {unless_zero(options.scale), unless_zero(options.softcap),
          vector_of(options.sink_logits, options.sink_logit_count, "sink_logits"), lse != nullptr};
}

std::vector<BatchEntry> entries_of(const longfold_batch_entry* batch, std::size_t count) {
  core::require(count > 0, "a batch needs a sequence");
  std::vector<BatchEntry> entries;
  for (const longfold_batch_entry& entry : array_of(batch, count, "batch")) {
    entries.push_back({given(entry.sequence, "a sequence of the batch")->value, entry.tokens});
  }
  return entries;
}

std::span<const std::int64_t> ids_of(const std::int64_t* token_ids, const Tensor& keys) {
  return {token_ids, token_ids != nullptr ? static_cast<std::size_t>(keys.shape()[0]) : 0};
}

template <typename Attend>
longfold_status give_attention(longfold_tensor** out, longfold_tensor** lse, const Attend& attend) {
  return guarded([&] {
    Result first(given(out, "out"));
    Result second(lse);
    Attention result = attend();
    first.give(std::move(result.out));
    second.give(std::move(result.lse));
  });
}

}  // namespace

longfold_status longfold_append(const longfold_batch_entry* batch, size_t count, int32_t layer,
                                const longfold_tensor* keys, const longfold_tensor* values, const int64_t* token_ids) {
  return guarded([&] {
    const std::vector entries = entries_of(batch, count);
    const Tensor& k = given(keys, "keys")->value;
    entries[0].sequence.cache().append(layer, entries, k, given(values, "values")->value, ids_of(token_ids, k));
  });
}

longfold_status longfold_attend(const longfold_batch_entry* batch, size_t count, int32_t layer,
                                const longfold_tensor* queries, const longfold_score_options* scores,
                                longfold_tensor** out, longfold_tensor** lse) {
  return give_attention(out, lse, [&] {
    const std::vector entries = entries_of(batch, count);
    return entries[0].sequence.cache().attend(layer, entries, given(queries, "queries")->value,
                                              {scores_of(scores, lse)});
  });
}

longfold_status longfold_step(const longfold_batch_entry* batch, size_t count, int32_t layer,
                              const longfold_tensor* queries, const longfold_tensor* keys,
                              const longfold_tensor* values, const int64_t* token_ids,
                              const longfold_score_options* scores, longfold_tensor** out, longfold_tensor** lse) {
  return give_attention(out, lse, [&] {
    const std::vector entries = entries_of(batch, count);
    const Tensor& k = given(keys, "keys")->value;
    return entries[0].sequence.cache().step(layer, entries, given(queries, "queries")->value, k,
                                            given(values, "values")->value, scores_of(scores, lse),
                                            ids_of(token_ids, k));
  });
}

longfold_status longfold_attention(const longfold_tensor* queries, const longfold_tensor* keys,
                                   const longfold_tensor* values, const longfold_attention_options* options,
                                   longfold_tensor** out, longfold_tensor** lse) {
  return give_attention(out, lse, [&] {
    const auto chosen = options_or<longfold_attention_options>(options, LONGFOLD_ATTENTION_OPTIONS_INIT);
    AttentionOptions native{scores_of(chosen.scores, lse), given(chosen.layout, "layout"), chosen.causal,
                            unless_zero(chosen.window), value_if_given(chosen.mask)};
    if (chosen.kv_length_count > 0)
      native.kv_lengths = vector_of(chosen.kv_lengths, chosen.kv_length_count, "kv_lengths");
    if (chosen.device != nullptr) native.device.emplace(chosen.device->value);
    return attention(given(queries, "queries")->value, given(keys, "keys")->value, given(values, "values")->value,
                     native);
  });
}

longfold_status longfold_merge(size_t count, longfold_tensor* const* outs, longfold_tensor* const* lses,
                               longfold_tensor** out, longfold_tensor** lse) {
  return give_attention(out, lse, [&] {
    std::vector<Attention> parts(count);
    for (std::size_t i = 0; i < count; ++i) {
      parts[i] = {given(given(outs, "outs")[i], "one of outs")->value,
                  given(given(lses, "lses")[i], "one of lses")->value};
    }
    return merge(parts);
  });
}
