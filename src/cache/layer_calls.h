// Append, attend and step on one layer, for a ragged batch of sequences. One sequence is a batch of one.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "cache/reservation.h"

namespace longfold::core {

struct BatchMember {
  PageTable* table;
  std::int64_t tokens;
  std::unique_ptr<Reservation>* reservation;  ///< While there is one, the table may lag behind its replays.

  const PageTable& current_table() const {
    if (*reservation) (*reservation)->catch_up(*table);
    return *table;
  }
};

/// `members` take consecutive rows of the tensors. Only `attend` may name a table twice, and it changes none.
struct LayerBatch {
  CacheState& cache;
  int layer;
  std::span<const BatchMember> members;
};

void append(const LayerBatch& batch, const Tensor& keys, const Tensor& values, std::span<const std::int64_t> token_ids);
Attention attend(const LayerBatch& batch, const Tensor& queries, const AttendOptions& options);
Attention step(const LayerBatch& batch, const Tensor& queries, const Tensor& keys, const Tensor& values,
               const ScoreOptions& options, std::span<const std::int64_t> token_ids);

}  // namespace longfold::core
