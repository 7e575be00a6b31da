// `core::BasisCall`. The search keeps one token in each lane, and sums squared differences, which cannot cancel.
#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/cpu/backend.h"
#include "backends/cpu/runtime/parallel.h"
#include "backends/cpu/runtime/scratch.h"
#include "formats/quad_layout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention/subtract_basis.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/attention/rope-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longfold::cpu::HWY_NAMESPACE {
namespace {

using core::kPageTokens;

/// For each token of one head of a page.
struct Nearest {
  float distances[kPageTokens];
  std::int32_t rows[kPageTokens];
};

/// Improves `nearest` with rows [begin, end) of [row][dim], for tokens that are [dim][token].
void search(const float* tokens, const float* rows, int dim, int begin, int end, Nearest& nearest) {
  constexpr int kRows = 4;
  constexpr int kVectors = kSumRegisters / kRows;
  for (int slot = 0; slot < kPageTokens; slot += kVectors * kLanes) {
    for (int first = begin; first < end; first += kRows) {
      const float* row[kRows];  // The last may be repeated, and is then no nearer than itself.
      for (int r = 0; r < kRows; ++r) row[r] = rows + std::min(first + r, end - 1) * dim;
      Floats sums[kRows][kVectors];
      for (auto& sum : sums) std::fill_n(sum, kVectors, hn::Zero(kFloats));
      for (int j = 0; j < dim; ++j) {
        for (int r = 0; r < kRows; ++r) {
          for (int v = 0; v < kVectors; ++v) {
            const Floats difference = hn::Sub(load(tokens + j * kPageTokens + slot + v * kLanes), splat(row[r][j]));
            sums[r][v] = hn::MulAdd(difference, difference, sums[r][v]);
          }
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int at = slot + i % kVectors * kLanes;
        const Floats distance = sums[i / kVectors][i % kVectors];
        const auto nearer = hn::Lt(distance, load(nearest.distances + at));
        store(hn::IfThenElse(nearer, distance, load(nearest.distances + at)), nearest.distances + at);
        hn::BlendedStore(hn::Set(kInts, first + i / kVectors), hn::RebindMask(kInts, nearer), kInts, nearest.rows + at);
      }
    }
  }
}

/// Until a page's residuals are written, their place holds its tokens before RoPE, as [dim][token] in order of pairs.
class Learner {
 public:
  explicit Learner(const core::BasisCall& call)
      : call_(call),
        dim_(call.format.dim),
        pages_(static_cast<int>(call.pages.size())),
        rope_(*call.format.basis, rope_table_.get(StripRope::table_floats(dim_))),
        rows_(row_memory_.get(std::size_t{1} * call.heads * call.rows * dim_)),
        among_fixed_(std::size_t{1} * call.heads * pages_),
        among_all_(among_fixed_.size()) {}

  void run() {
    const int moving = call_.rows - call_.keyed_rows;
    for_each_page(10, [&](int head, int page) HWY_ATTR { load_tokens(head, page); });
    for_each_head([&](int head) HWY_ATTR { set_fixed_rows(head); });
    for_each_page(call_.keyed_rows, [&](int head, int page) HWY_ATTR {
      Nearest& nearest = among_fixed_[index(head, page)];
      std::ranges::fill(nearest.distances, INFINITY);
      search(tokens(head, page), row_of(head, 0), dim_, 0, call_.keyed_rows, nearest);
    });
    if (moving > 0) for_each_head([&](int head) HWY_ATTR { start_moving_rows(head); });
    for (int step = 0; moving > 0 && step < core::BasisCall::kSteps; ++step) {
      for_each_page(moving, [&](int head, int page) HWY_ATTR { search_moving_rows(head, page); });
      for_each_head([&](int head) HWY_ATTR {
        move_to_means(head, call_.keyed_rows, call_.rows, [&](int token) {
          return among_all_[index(head, token / kPageTokens)].rows[token % kPageTokens];
        });
      });
    }
    for_each_page(moving + 10, [&](int head, int page) HWY_ATTR {
      search_moving_rows(head, page);
      subtract(head, page);
    });
  }

 private:
  std::int64_t elements() const { return std::int64_t{call_.tokens()} * call_.heads * dim_; }

  template <typename Body>
  void for_each_page(int work_per_element, const Body& body) const {
    parallel_for(std::int64_t{call_.heads} * pages_, elements() * work_per_element,
                 [&](std::int64_t i) { body(static_cast<int>(i / pages_), static_cast<int>(i % pages_)); });
  }

  template <typename Body>
  void for_each_head(const Body& body) const {
    parallel_for(call_.heads, elements() * 10, [&](std::int64_t head) { body(static_cast<int>(head)); });
  }

  std::size_t index(int head, int page) const { return std::size_t{1} * page * call_.heads + head; }
  std::byte* exact(int head, int page) const {
    return call_.exact->host() + index(head, page) * kPageTokens * dim_ * size_of(call_.format.dtype);
  }
  float* tokens(int head, int page) const {
    return reinterpret_cast<float*>(call_.residuals->host()) + index(head, page) * kPageTokens * dim_;
  }
  /// Its elements lie `kPageTokens` apart.
  const float* token_of(int head, int token) const { return tokens(head, token / kPageTokens) + token % kPageTokens; }
  float* row_of(int head, int row) const { return rows_ + (std::size_t{1} * head * call_.rows + row) * dim_; }
  std::byte* basis(int head) const { return call_.basis.head(head, dim_).host(); }

  void load_tokens(int head, int page) const {
    float* to = tokens(head, page);
    with_elements(call_.format.dtype, exact(head, page), [&](const auto* from) HWY_ATTR {
      for (int slot = 0; slot < kPageTokens; slot += kLanes) {
        if (call_.format.side == core::Side::kKeys) {
          rope_.for_each_angle(call_.pages[page].position + slot, [&](int pair, int x, int y, Pair angle) HWY_ATTR {
            const Pair before =
                turn_back({load(from + x * kPageTokens + slot), load(from + y * kPageTokens + slot)}, angle);
            store(before.x, to + 2 * pair * kPageTokens + slot);
            store(before.y, to + (2 * pair + 1) * kPageTokens + slot);
          });
          continue;
        }
        for (int first = 0; first < dim_; first += kLanes) {
          HWY_ALIGN float square[kLanes][kLanes];
          transpose_block([&](int lane) HWY_ATTR { return load(from + (slot + lane) * dim_ + first); }, square[0],
                          kLanes);
          for (int j = first; j < std::min(first + kLanes, dim_); ++j) {
            store(load(square[j - first]), to + j * kPageTokens + slot);
          }
        }
      }
    });
  }

  template <typename Element>
  void set_row(int head, int row, const Element& element) const {
    for (int j = 0; j < dim_; ++j) {
      const std::uint16_t rounded = core::to_bf16(static_cast<float>(element(j)));
      core::write_as(basis(head) + 2 * (row * dim_ + j), rounded);
      row_of(head, row)[j] = core::from_bf16(rounded);
    }
  }

  void set_fixed_rows(int head) const {
    const auto* old = reinterpret_cast<const hwy::bfloat16_t*>(basis(head));
    const int count = call_.old_rows * dim_;
    for (int i = 0; i < count; i += kLanes) store_first(load(old + i), row_of(head, 0) + i, count - i);
    for (int row = call_.old_rows; row < call_.keyed_rows; ++row) set_row(head, row, [](int) { return 0; });
    move_to_means(head, call_.old_rows, call_.keyed_rows, [&](int token) { return call_.own_rows[token]; });
  }

  void start_moving_rows(int head) const {
    const auto bid = [&](int token) {
      return call_.draws[token] * among_fixed_[index(head, token / kPageTokens)].distances[token % kPageTokens];
    };
    for (int row = call_.keyed_rows; row < call_.rows; ++row) {
      int seed = call_.stretch_begin(row);
      for (int token = seed, end = call_.stretch_begin(row + 1); token < end; ++token) {
        if (bid(token) > bid(seed)) seed = token;
      }
      set_row(head, row, [&](int j) { return token_of(head, seed)[j * kPageTokens]; });
    }
  }

  void search_moving_rows(int head, int page) {
    Nearest& nearest = among_all_[index(head, page)] = among_fixed_[index(head, page)];
    search(tokens(head, page), row_of(head, 0), dim_, call_.keyed_rows, call_.rows, nearest);
  }

  /// Moves those of rows [begin, end) that have tokens.
  template <typename RowOfToken>
  void move_to_means(int head, int begin, int end, const RowOfToken& row_of_token) const {
    std::vector<double> sums(std::size_t{1} * (end - begin) * dim_);
    std::vector<int> counts(end - begin);
    for (int token = 0; token < call_.tokens(); ++token) {
      const int i = row_of_token(token) - begin;
      if (i < 0) continue;
      ++counts[i];
      const float* from = token_of(head, token);
      for (int j = 0; j < dim_; ++j) sums[i * dim_ + j] += from[j * kPageTokens];
    }
    for (int i = 0; i < end - begin; ++i) {
      if (counts[i] > 0) set_row(head, begin + i, [&](int j) { return sums[i * dim_ + j] / counts[i]; });
    }
  }

  void subtract(int head, int page) const {
    const core::QuadLayout layout(call_.format);
    const core::WriteJob& job = call_.pages[page];
    auto* tail = reinterpret_cast<std::uint8_t*>(job.target.host() + head * layout.head_bytes + layout.tail_offset);
    std::ranges::copy(among_all_[index(head, page)].rows, tail);
    float* to = tokens(head, page);
    if (call_.format.side == core::Side::kKeys) {
      rope_.turn_rows(basis(head), tail, job.position, to);
    } else {
      for (int slot = 0; slot < kPageTokens; ++slot) std::copy_n(row_of(head, tail[slot]), dim_, to + slot * dim_);
    }
    with_elements(call_.format.dtype, exact(head, page), [&](const auto* from) HWY_ATTR {
      for (int i = 0; i < kPageTokens * dim_; i += kLanes) store(hn::Sub(load(from + i), load(to + i)), to + i);
    });
  }

  const core::BasisCall& call_;
  int dim_;
  int pages_;
  Scratch<float> rope_table_;
  Scratch<float> row_memory_;
  StripRope rope_;
  float* rows_;                       ///< The basis in f32, [head][row][dim].
  std::vector<Nearest> among_fixed_;  ///< Of the rows below `keyed_rows`, which are searched only once.
  std::vector<Nearest> among_all_;
};

void learn_and_subtract(const core::BasisCall& call) { Learner(call).run(); }

}  // namespace
}  // namespace longfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longfold::cpu {

HWY_EXPORT(learn_and_subtract);

void subtract_basis(const core::BasisCall& call) { HWY_DYNAMIC_DISPATCH(learn_and_subtract)(call); }

}  // namespace longfold::cpu
#endif
