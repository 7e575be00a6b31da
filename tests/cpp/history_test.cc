// Random histories of a few sequences against plain arrays of their tokens, while allocations fail.
#include <list>
#include <random>
#include <utility>

#include "heap.h"
#include "ops/backend.h"
#include "scratch_file.h"
#include "tokens.h"

namespace longfold::test::history_test {
namespace {

using enum Format;

constexpr int kHeads = 2;
constexpr int kDim = 128;
constexpr std::size_t kDeviceBytes = std::size_t{48} << 20;

/// Of one token. Another token would be 1.4 away.
double loss_of(Format format) {
  if (!is_quantized(format)) return format == kF16 ? 0 : 0.004;
  const std::string_view name = name_of(format);
  if (name.ends_with("int8")) return 0.02;
  return name.ends_with('4') ? 0.2 : 1.1;
}

class History {
 public:
  History(const Device& limited, Format format, unsigned seed)
      : device_(limited),
        format_(format),
        random_(seed),
        window_(pick({40, 200, INT32_MAX, INT32_MAX})),
        cache_({.layers = {{format, format, window_, limited}},
                .kv_heads = kHeads,
                .head_dim = kDim,
                .hot_tokens = pick({0, 5, 128}),
                .exact_prefix = pick({0, 4, 70})}) {
    branches_.push_back({cache_.sequence(), Tokens::normal(0, kHeads, kDim, 0), Tokens::normal(0, kHeads, kDim, 0)});
  }

  void take_a_step() {
    Branch& branch = *std::next(branches_.begin(), below(std::ssize(branches_)));
    const std::int64_t action = below(10);
    if (action < 4) {
      append(branch, action == 0);
    } else if (action < 6) {
      truncate(branch);
    } else if (action == 6) {
      save_and_load(branch);
    } else if (action == 7) {
      attend(branch);
    } else if (branches_.size() < 3) {
      Branch child{cache_.sequence(), branch.given, branch.stored, branch.was_truncated};
      if (attempt([&] { child.sequence = branch.sequence.fork(); })) branches_.push_back(std::move(child));
    } else {
      branches_.remove_if([&](const Branch& each) { return &each == &branch; });
    }
    for (const Branch& each : branches_) {
      ASSERT_EQ(each.sequence.length(), each.given.count());
      ASSERT_EQ(Tokens::read(each.sequence), each.stored);
    }
  }

  std::size_t bytes_after_freeing_all() {
    branches_.clear();
    return cache_.reserved_bytes();
  }

  int failures = 0;

 private:
  struct Branch {
    Sequence sequence;
    Tokens given;
    Tokens stored;               ///< What it read as after its own last change.
    bool was_truncated = false;  ///< Since it was last loaded.
  };

  std::int64_t below(std::int64_t end) { return static_cast<std::int64_t>(random_() % end); }
  std::int64_t pick(std::initializer_list<std::int64_t> choices) { return choices.begin()[below(std::ssize(choices))]; }

  /// One call in three runs on a device that is nearly full, or on the host with one `new` that fails. A GPU's driver
  /// would not survive the second, and nor would nlohmann-json, whose destructor allocates.
  bool attempt(const std::function<void()>& call, bool uses_json = false) {
    const std::size_t bytes = cache_.nbytes();
    const std::int64_t trouble = below(6);
    bool succeeded = false;
    try {
      const auto ballast = trouble == 0 ? fill_device() : std::vector<std::shared_ptr<core::Buffer>>();
      const bool fails_on_heap = trouble == 1 && device_.backend()->uses_host_memory() && !uses_json;
      const FailingAllocation failing(fails_on_heap ? below(1 << below(8)) : -1);
      call();
      succeeded = true;
    } catch (const OutOfMemory&) {
      ++failures;
    } catch (const std::bad_alloc&) {
      ++failures;
    }
    EXPECT_TRUE(succeeded || trouble <= 1);
    EXPECT_TRUE(cache_.nbytes() == bytes || succeeded);
    return succeeded;
  }

  std::vector<std::shared_ptr<core::Buffer>> fill_device() {
    const auto room = device_.backend()->allocate(4 + 4 * below(1 << below(17)));
    std::vector<std::shared_ptr<core::Buffer>> ballast;
    for (std::size_t bytes = kDeviceBytes; bytes >= 1024;) {
      try {
        ballast.push_back(device_.backend()->allocate(bytes));
      } catch (const OutOfMemory&) {
        bytes /= 4;
      }
    }
    return ballast;
  }

  void note_change(Branch& branch, Tokens given) const {
    branch.given = std::move(given);
    branch.stored = Tokens::read(branch.sequence);
    ASSERT_GE(branch.stored.count(), std::min(branch.given.count(), window_ - 1));
    ASSERT_LE(branch.stored.count(), branch.given.count());
    const Tokens want = branch.given.last(branch.stored.count());
    EXPECT_LE(worst_token_error(branch.stored.k, want.k), loss_of(format_));
    EXPECT_LE(worst_token_error(branch.stored.v, want.v), loss_of(format_));
  }

  void append(Branch& branch, bool attends) {
    const Tokens chunk = Tokens::normal(attends ? 1 : pick({1, 63, 64, 65, 1 + below(250)}), kHeads, kDim, random_());
    const Array q = Array::normal(1, 4 * kHeads, kDim, random_());
    const std::array tensors{q.tensor(), chunk.k.tensor(), chunk.v.tensor()};
    Attention result;
    const bool succeeded = attempt([&] {
      if (attends) {
        result = branch.sequence.step(0, tensors[0], tensors[1], tensors[2]);
      } else {
        branch.sequence.append(0, tensors[1], tensors[2]);
      }
    });
    if (!succeeded) return;
    if (attends) expect_attention(result, q, branch.stored.followed_by(chunk));
    note_change(branch, branch.given.followed_by(chunk));
  }

  void attend(const Branch& branch) {
    if (branch.stored.count() < std::min(branch.given.count(), window_) || branch.given.count() == 0) return;
    const Array q = Array::normal(1, 4 * kHeads, kDim, random_());
    const Tensor queries = q.tensor();
    Attention result;
    if (attempt([&] { result = branch.sequence.attend(0, queries); })) expect_attention(result, q, branch.stored);
  }

  void expect_attention(const Attention& result, const Array& q, const Tokens& seen) const {
    const Array want = attention_in_float64(q, seen.k, seen.v, {seen.count() - 1, 0, window_}).out;
    EXPECT_LE(relative_error(Array(result.out), want), kernel_bound(format_));
  }

  void truncate(Branch& branch) {
    const std::int64_t length = std::max<std::int64_t>(branch.given.count() - below(pick({5, 70, 400})), 0);
    const std::int64_t dropped = branch.given.count() - branch.stored.count();
    if (length > 0 && dropped > 0 && length + 1 - window_ < dropped) {
      expect_error<InvalidArgument>([&] { branch.sequence.truncate(length); }, "the window has dropped");
    } else if (attempt([&] { branch.sequence.truncate(length); })) {
      const Tokens kept = branch.stored.slice(0, std::max<std::int64_t>(length - dropped, 0));
      note_change(branch, branch.given.slice(0, length));
      EXPECT_EQ(branch.stored, kept);
      branch.was_truncated = true;
    }
  }

  /// The loaded sequence takes the place of the saved one.
  void save_and_load(Branch& branch) {
    const ScratchFile file;
    if (!attempt([&] { branch.sequence.save(file.path()); }, true)) {
      EXPECT_FALSE(std::filesystem::exists(file.path()));
      return;
    }
    if (!attempt([&] { branch.sequence = cache_.load(file.path()); }, true)) return;
    if (!std::exchange(branch.was_truncated, false) || !is_quantized(format_) || branch.stored.count() == 0) return;
    // The file has encoded the tokens around a cut again, from what the cache held of them.
    const Tokens loaded = Tokens::read(branch.sequence);
    ASSERT_EQ(loaded.count(), branch.stored.count());
    EXPECT_LE(relative_error(loaded.k, branch.stored.k), loss_of(format_));
    EXPECT_LE(relative_error(loaded.v, branch.stored.v), loss_of(format_));
    branch.given = branch.given.slice(0, branch.given.count() - loaded.count()).followed_by(loaded);
    branch.stored = loaded;
  }

  Device device_;
  Format format_;
  std::mt19937 random_;
  std::int64_t window_;
  Cache cache_;
  std::list<Branch> branches_;
};

class Histories : public OnEachDevice {};

TEST_P(Histories, MatchPlainArraysWhileAllocationsFail) {
  const Device limited = own_device(GetParam(), {.memory_limit = kDeviceBytes});
  const std::vector<Format> few{kF16, kInt4, kBasisTq4};  // A software GPU takes seconds to compile each.
  const bool is_quick = GetParam() == "cpu" || GetParam() == "cuda";
  const char* more = std::getenv("LONGFOLD_HISTORIES");
  unsigned seed = 0;
  int failures = 0;
  for (int round = 0; round < (more != nullptr ? std::stoi(more) : 1); ++round) {
    for (const Format format : is_quick ? formats() : few) {
      History history(limited, format, ++seed);
      for (int step = 0; step < 80 && !HasFailure(); ++step) {
        SCOPED_TRACE(::testing::Message() << name_of(format) << ", seed " << seed << ", step " << step);
        history.take_a_step();
      }
      EXPECT_EQ(history.bytes_after_freeing_all(), 0U);
      failures += history.failures;
    }
  }
  EXPECT_GT(failures, 0);
}

LONGFOLD_RUN_ON_EACH_DEVICE(Histories);

}  // namespace
}  // namespace longfold::test::history_test
