#include <algorithm>
#include <functional>
#include <numeric>

#include "backends/reference/backend.h"
#include "common/numbers.h"
#include "formats/plain_layout.h"

namespace longfold::reference {
namespace {

using core::kPageTokens;
using Vector = std::vector<double>;

double squared_distance(const Vector& a, const Vector& b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                               [](double x, double y) { return (x - y) * (x - y); });
}

/// One head of a `core::BasisCall`.
class Learner {
 public:
  Learner(const core::BasisCall& call, int head)
      : call_(call), head_(head), dim_(call.format.dim), basis_(call.basis.head(head, dim_).host()) {
    const core::PlainLayout exact(call.format.exact());
    Vector vector(dim_);
    for (int token = 0; token < call.tokens(); ++token) {
      exact.decode_token(call.exact->host() + head_index(token) * exact.head_bytes(), token % kPageTokens, vector);
      tokens_.push_back(call.format.basis->unturned(vector, position_of(token)));
    }
  }

  void run() {
    for (int row = call_.old_rows; row < call_.keyed_rows; ++row) {
      set_row(row, Vector(dim_));
      move_to_mean(row, call_.own_rows);
    }
    const std::vector<std::int32_t> before = nearest_rows(call_.keyed_rows);
    const std::vector<Vector> keyed = first_rows(call_.keyed_rows);
    const auto bid = [&](int token) {
      return call_.draws[token] * squared_distance(tokens_[token], keyed[before[token]]);
    };
    for (int row = call_.keyed_rows; row < call_.rows; ++row) {
      int seed = call_.stretch_begin(row);
      for (int token = seed; token < call_.stretch_begin(row + 1); ++token) {
        if (bid(token) > bid(seed)) seed = token;
      }
      set_row(row, tokens_[seed]);
    }
    for (int step = 0; step < core::BasisCall::kSteps; ++step) {
      const std::vector<std::int32_t> nearest = nearest_rows(call_.rows);
      for (int row = call_.keyed_rows; row < call_.rows; ++row) move_to_mean(row, nearest);
    }
    subtract(nearest_rows(call_.rows));
  }

 private:
  std::int64_t position_of(int token) const { return call_.pages[token / kPageTokens].position + token % kPageTokens; }
  std::size_t head_index(int token) const { return token / kPageTokens * call_.heads + head_; }

  double element(int row, int j) const { return core::load_element(DType::kBF16, basis_ + 2 * (row * dim_ + j)); }

  void set_row(int row, const Vector& vector) {
    for (int j = 0; j < dim_; ++j) {
      core::store_element(DType::kBF16, basis_ + 2 * (row * dim_ + j), static_cast<float>(vector[j]));
    }
  }

  std::vector<Vector> first_rows(int count) const {
    std::vector<Vector> rows(count, Vector(dim_));
    for (int row = 0; row < count; ++row) {
      for (int j = 0; j < dim_; ++j) rows[row][j] = element(row, j);
    }
    return rows;
  }

  std::vector<std::int32_t> nearest_rows(int count) const {
    const std::vector<Vector> rows = first_rows(count);
    std::vector<std::int32_t> nearest(tokens_.size());
    Vector distances(count);
    for (int token = 0; token < call_.tokens(); ++token) {
      for (int row = 0; row < count; ++row) distances[row] = squared_distance(tokens_[token], rows[row]);
      nearest[token] = static_cast<std::int32_t>(std::ranges::min_element(distances) - distances.begin());
    }
    return nearest;
  }

  void move_to_mean(int row, std::span<const std::int32_t> rows_of_tokens) {
    const auto count = static_cast<double>(std::ranges::count(rows_of_tokens, row));
    Vector mean(dim_);
    for (int token = 0; token < call_.tokens(); ++token) {
      for (int j = 0; j < dim_ && rows_of_tokens[token] == row; ++j) mean[j] += tokens_[token][j] / count;
    }
    if (count > 0) set_row(row, mean);
  }

  void subtract(const std::vector<std::int32_t>& nearest) {
    const core::PlainLayout cold(call_.format);
    for (int token = 0; token < call_.tokens(); ++token) {
      const int slot = token % kPageTokens;
      std::byte* page = call_.pages[token / kPageTokens].target.host() + head_ * cold.head_bytes();
      page[cold.tail_offset() + slot] = static_cast<std::byte>(nearest[token]);
      for (int j = 0; j < dim_; ++j) tokens_[token][j] -= element(nearest[token], j);
      auto* residual =
          reinterpret_cast<float*>(call_.residuals->host()) + (head_index(token) * kPageTokens + slot) * dim_;
      std::ranges::copy(call_.format.basis->turned(tokens_[token], position_of(token)), residual);
    }
  }

  const core::BasisCall& call_;
  int head_;
  int dim_;
  std::byte* basis_;
  std::vector<Vector> tokens_;  ///< Before RoPE, in the order of pairs.
};

}  // namespace

void subtract_basis(const core::BasisCall& call) {
  for (int head = 0; head < call.heads; ++head) Learner(call, head).run();
}

}  // namespace longfold::reference
