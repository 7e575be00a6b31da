#include "cache/file/recentre.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "common/numbers.h"
#include "ops/encode_rows.h"

namespace longfold::file {
namespace {

using core::kPageTokens;
using Vector = std::vector<double>;

void add(Vector& sum, const Vector& x, double factor) {
  for (std::size_t j = 0; j < sum.size(); ++j) sum[j] += factor * x[j];
}

/// One head of one token.
struct Member {
  std::byte* row;
  std::int64_t position;
  std::span<const std::byte> gains{};  ///< Between the row and `difference`.
  Vector difference{};                 ///< From its centre. With a basis, before RoPE and in the order of pairs.
  bool is_outlier = false;
};

using Group = std::vector<Member>;  ///< Those with one centre.

Vector mean_of(const Group& group) {
  Vector mean(group.front().difference.size());
  const auto count = static_cast<double>(std::ranges::count(group, false, &Member::is_outlier));
  for (const Member& member : group) add(mean, member.difference, member.is_outlier ? 0 : 1 / count);
  return mean;
}

/// Squared, in units of their own mean.
Vector distances_from(const Vector& centre, const Group& group) {
  Vector distances;
  for (const Member& member : group) {
    Vector away = member.difference;
    add(away, centre, -1);
    distances.push_back(std::inner_product(away.begin(), away.end(), away.begin(), 0.0));
  }
  const double typical = std::reduce(distances.begin(), distances.end()) / static_cast<double>(group.size());
  for (double& distance : distances) distance = typical > 0 ? distance / typical : 1;
  return distances;
}

/// As in an encoder, one huge token must not shift the others.
void mark_outliers(Group& group) {
  const Vector distances = distances_from(mean_of(group), group);
  for (std::size_t i = 0; i < group.size(); ++i) group[i].is_outlier = distances[i] > core::kOutlierDistance;
}

/// A row of a basis serves pages whose tokens may differ much in size. The plain mean would follow the noise of the
/// large ones, and leave the small ones with residuals larger than themselves. Each round comes nearer to those.
Vector weighted_mean_of(const Group& group) {
  constexpr double kLeastDistance = 1e-3;
  constexpr int kRounds = 4;
  Vector mean = mean_of(group);
  for (int round = 0; round < kRounds; ++round) {
    Vector weights = distances_from(mean, group);
    for (std::size_t i = 0; i < group.size(); ++i)
      weights[i] = group[i].is_outlier ? 0 : 1 / (weights[i] + kLeastDistance);
    const double total = std::reduce(weights.begin(), weights.end());
    std::ranges::fill(mean, 0);
    for (std::size_t i = 0; i < group.size(); ++i) add(mean, group[i].difference, weights[i] / total);
  }
  return mean;
}

class Recentring {
 public:
  explicit Recentring(const core::SideFormat& format) : format_(format), layout_(format) {}

  /// Gives one head of a page with a mean new gains and a new mean. Its members are not yet encoded again.
  Group renew(PageRows& pages, std::size_t page, std::size_t head) const {
    const core::Span& span = pages.spans()[page];
    std::vector<Vector> keys(span.count, Vector(format_.dim));
    for (int slot = 0; slot < span.count; ++slot) {
      layout_.decode(pages.row(span.position + slot, head), pages.mean(page, head), keys[slot]);
      scale(keys[slot], pages.gains(page, head), 1);
    }
    replace_gains(keys, pages.gains(page, head));
    Group group;
    for (int slot = 0; slot < span.count; ++slot) {
      scale(keys[slot], pages.gains(page, head), -1);  // The mean is of keys without their gains.
      group.push_back({pages.row(span.position + slot, head), span.position + slot, {}, std::move(keys[slot])});
    }
    std::fill_n(pages.mean(page, head), format_.dim * size_of(DType::kBF16), std::byte{0});
    move(pages.mean(page, head), group);
    return group;
  }

  /// Gives one head of a page with a basis new gains. `moved` has, for each token, the member that it is or null. If
  /// the gains change, the other tokens must be encoded again too, and each is added to `groups` alone.
  void renew_gains(PageRows& pages, std::size_t page, std::size_t head, std::span<const Member* const> moved,
                   std::vector<Group>& groups) const {
    const core::Span& span = pages.spans()[page];
    std::vector<Vector> residuals;
    Group others;
    for (int slot = 0; slot < span.count; ++slot) {
      const std::int64_t position = span.position + slot;
      if (moved[slot] == nullptr) others.push_back(member_at(pages, page, head, position));
      residuals.push_back(turned((moved[slot] == nullptr ? others.back() : *moved[slot]).difference, position));
    }
    if (!replace_gains(residuals, pages.gains(page, head))) return;
    for (Member& other : others) groups.emplace_back().push_back(std::move(other));
  }

  /// Of a side with a basis.
  Member member_at(PageRows& pages, std::size_t page, std::size_t head, std::int64_t position) const {
    Member result{pages.row(position, head), position, pages.gains(page, head)};
    result.difference = decode(result);
    return result;
  }

  /// Moves a centre in bf16 to the mean of its members, which are not yet encoded again.
  void move(std::byte* centre, Group& group) const {
    mark_outliers(group);
    Vector shift = format_.basis ? weighted_mean_of(group) : mean_of(group);
    const core::Rotation& rotation = format_.stages()[0].rotation;
    if (format_.is_centred()) rotation.apply(shift);
    for (int j = 0; j < format_.dim; ++j, centre += size_of(DType::kBF16)) {
      const double old = core::load_element(DType::kBF16, centre);
      const double moved = std::clamp<double>(old + shift[j], -core::kLargestBf16, core::kLargestBf16);
      core::store_element(DType::kBF16, centre, static_cast<float>(moved));
      shift[j] = core::load_element(DType::kBF16, centre) - old;
    }
    if (format_.is_centred()) rotation.undo(shift);
    for (Member& member : group) add(member.difference, shift, -1);
  }

  /// A small shift would leave every code as it was, and with them their telltale sum. So members form chains, in which
  /// each makes up for half of what the earlier ones have lost, and the last for all of it. All chains go side by side.
  void encode(const std::vector<Group>& groups) const {
    std::vector<Chain> chains;
    for (const Group& group : groups) {
      for (std::span rest(group); !rest.empty(); rest = rest.subspan(chains.back().members.size())) {
        chains.push_back({rest.first(std::min<std::size_t>(rest.size(), kPageTokens)), Vector(format_.dim)});
      }
    }
    while (!chains.empty()) {
      encode_first_members(chains);
      std::erase_if(chains, [](const Chain& chain) { return chain.members.empty(); });
    }
  }

 private:
  struct Chain {
    std::span<const Member> members;
    Vector lost;
  };

  /// `power` is 1 to apply the gains, if there are any, and -1 to take them out.
  void scale(Vector& x, std::span<const std::byte> gains, int power) const {
    if (!gains.empty()) core::apply_gains(format_.gain_table(), gains.data(), power, x);
  }

  /// Chooses the gains of a page from its keys or residuals, as an encoder does. Returns whether they have changed.
  bool replace_gains(const std::vector<Vector>& keys, std::span<std::byte> gains) const {
    const std::vector old(gains.begin(), gains.end());
    core::choose_gains(format_.gain_table(), keys, format_.is_centred(), gains);
    return !std::ranges::equal(old, gains);
  }

  Vector decode(const Member& member) const {
    Vector vector(format_.dim);
    layout_.decode(member.row, nullptr, vector);
    scale(vector, member.gains, 1);
    return turns() ? format_.basis->unturned(vector, member.position) : vector;
  }
  bool turns() const { return format_.basis && format_.basis->turning_pairs() > 0; }
  Vector turned(const Vector& x, std::int64_t position) const {
    return turns() ? format_.basis->turned(x, position) : x;
  }

  void multiply_scales(std::byte* row, int exponent) const {
    std::array<std::uint8_t, core::kMaxDim> codes{};
    for (int stage = 0; stage < std::ssize(format_.stages()); ++stage) {
      const float small = core::from_bf16(layout_.get_stage(row, stage, codes.data()));
      const float large = std::clamp(std::ldexp(small, exponent), -core::kLargestBf16, core::kLargestBf16);
      layout_.put_stage(row, stage, codes.data(), core::to_bf16(large));
    }
  }

  void encode_first_members(std::vector<Chain>& chains) const {
    std::vector<float> vectors;
    std::vector<int> exponents;  // A difference of two floats may not be one, so each vector is encoded at about 1.
    for (const auto& [members, lost] : chains) {
      Vector vector = members[0].difference;
      if (!members[0].is_outlier) add(vector, lost, members.size() == 1 ? 1 : 0.5);
      vector = turned(vector, members[0].position);
      scale(vector, members[0].gains, -1);
      std::frexp(std::ranges::max(vector, {}, [](double x) { return std::abs(x); }), &exponents.emplace_back());
      for (const double x : vector) vectors.push_back(static_cast<float>(std::ldexp(x, -exponents.back())));
    }
    const std::vector<std::byte> rows =
        core::encode_rows(format_, Tensor::view(vectors.data(), DType::kF32, {std::ssize(chains), format_.dim}));
    for (std::size_t i = 0; i < chains.size(); ++i) {
      auto& [members, lost] = chains[i];
      std::memcpy(members[0].row, &rows[i * layout_.row_bytes()], layout_.row_bytes());
      multiply_scales(members[0].row, exponents[i]);
      if (!members[0].is_outlier) {
        add(lost, members[0].difference, 1);
        add(lost, decode(members[0]), -1);
      }
      members = members.subspan(1);
    }
  }

  const core::SideFormat& format_;
  core::PlainLayout layout_;
};

/// For the pages that were cut, or that hold a member of `groups`.
void renew_gains_around(const Recentring& recentring, PageRows& pages, std::size_t head, std::vector<Group>& groups) {
  if (pages.spans().empty()) return;
  const std::int64_t first = pages.spans().front().position;
  std::vector<const Member*> members(pages.spans().back().end() - first);
  for (const Group& group : groups) {
    for (const Member& member : group) members[member.position - first] = &member;
  }
  for (std::size_t page = 0; page < pages.spans().size(); ++page) {
    const core::Span& span = pages.spans()[page];
    const auto moved = std::span(members).subspan(span.position - first, span.count);
    if (core::PagePool::is_cut(span) || std::ranges::count(moved, nullptr) < span.count) {
      recentring.renew_gains(pages, page, head, moved, groups);
    }
  }
}

}  // namespace

void recentre_cut_pages(PageRows& pages) {
  const Recentring recentring(pages.format());
  std::vector<Group> groups;
  for (std::size_t page = 0; page < pages.spans().size(); ++page) {
    if (!core::PagePool::is_cut(pages.spans()[page])) continue;
    for (std::size_t head = 0; head < pages.heads(); ++head) {
      if (pages.format().is_centred()) {
        groups.push_back(recentring.renew(pages, page, head));
      } else {
        recentring.renew_gains(pages, page, head, std::array<const Member*, kPageTokens>{}, groups);
      }
    }
  }
  recentring.encode(groups);
}

void recentre_stale_rows(PageRows& pages, const std::vector<bool>& is_stale, std::span<std::byte> elements) {
  const Recentring recentring(pages.format());
  const std::size_t row_bytes = pages.format().dim * size_of(DType::kBF16);
  for (std::size_t head = 0; head < pages.heads(); ++head) {
    std::vector<Group> groups(is_stale.size());
    for (std::size_t page = 0; page < pages.spans().size(); ++page) {
      const core::Span& span = pages.spans()[page];
      for (std::int64_t position = span.position; position < span.end(); ++position) {
        const auto row = static_cast<std::size_t>(*pages.basis_row(position, head));
        if (is_stale.at(row)) groups[row].push_back(recentring.member_at(pages, page, head, position));
      }
    }
    for (std::size_t row = 0; row < groups.size(); ++row) {
      const std::span centre = elements.subspan((head * groups.size() + row) * row_bytes, row_bytes);
      if (!groups[row].empty()) {
        recentring.move(centre.data(), groups[row]);
      } else if (is_stale[row]) {
        std::ranges::fill(centre, std::byte{0});
      }
    }
    if (pages.format().has_gains()) renew_gains_around(recentring, pages, head, groups);
    recentring.encode(groups);
  }
}

}  // namespace longfold::file
