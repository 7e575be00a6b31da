#include "cache/file/recentre.h"

#include <algorithm>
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
  Vector difference{};  ///< From its centre. With a basis, before RoPE and in the order of pairs.
  bool is_outlier = false;
};

using Group = std::vector<Member>;  ///< Those with one centre.

Vector mean_of(const Group& group) {
  Vector mean(group.front().difference.size());
  const auto count = static_cast<double>(std::ranges::count(group, false, &Member::is_outlier));
  for (const Member& member : group) add(mean, member.difference, member.is_outlier ? 0 : 1 / count);
  return mean;
}

/// As in an encoder, one huge token must not shift the others.
void mark_outliers(Group& group) {
  const Vector mean = mean_of(group);
  Vector distances;
  for (const Member& member : group) {
    Vector away = member.difference;
    add(away, mean, -1);
    distances.push_back(std::inner_product(away.begin(), away.end(), away.begin(), 0.0));
  }
  const double typical = std::reduce(distances.begin(), distances.end()) / static_cast<double>(group.size());
  for (std::size_t i = 0; i < group.size(); ++i) group[i].is_outlier = distances[i] > core::kOutlierDistance * typical;
}

class Recentring {
 public:
  explicit Recentring(const core::SideFormat& format) : format_(format), layout_(format) {}

  /// Moves a centre in bf16 to the mean of its members, which are not yet encoded again.
  void move(std::byte* centre, Group& group) const {
    for (Member& member : group) member.difference = decode(member);
    mark_outliers(group);
    Vector shift = mean_of(group);
    const core::Rotation& rotation = format_.stages()[0].rotation;
    if (format_.is_centred()) rotation.apply(shift);
    for (int j = 0; j < format_.dim; ++j, centre += size_of(DType::kBF16)) {
      const double old = core::load_element(DType::kBF16, centre);
      core::store_element(DType::kBF16, centre, static_cast<float>(old + shift[j]));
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

  Vector decode(const Member& member) const {
    Vector vector(format_.dim);
    layout_.decode(member.row, nullptr, vector);
    return turns() ? format_.basis->unturned(vector, member.position) : vector;
  }
  bool turns() const { return format_.basis && format_.basis->turning_pairs() > 0; }

  void encode_first_members(std::vector<Chain>& chains) const {
    std::vector<float> vectors;
    for (const auto& [members, lost] : chains) {
      Vector vector = members[0].difference;
      if (!members[0].is_outlier) add(vector, lost, members.size() == 1 ? 1 : 0.5);
      if (turns()) vector = format_.basis->turned(vector, members[0].position);
      vectors.insert(vectors.end(), vector.begin(), vector.end());
    }
    const std::vector<std::byte> rows =
        core::encode_rows(format_, Tensor::view(vectors.data(), DType::kF32, {std::ssize(chains), format_.dim}));
    for (std::size_t i = 0; i < chains.size(); ++i) {
      auto& [members, lost] = chains[i];
      std::memcpy(members[0].row, &rows[i * layout_.row_bytes()], layout_.row_bytes());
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

}  // namespace

void recentre_cut_pages(PageRows& pages) {
  const Recentring recentring(pages.format());
  std::vector<Group> groups;
  for (std::size_t page = 0; page < pages.spans().size(); ++page) {
    const core::Span& span = pages.spans()[page];
    if (!core::PagePool::is_cut(span)) continue;
    for (std::size_t head = 0; head < pages.heads(); ++head) {
      Group& group = groups.emplace_back();
      for (std::int64_t position = span.position; position < span.end(); ++position) {
        group.push_back({pages.row(position, head), position});
      }
      recentring.move(pages.mean(page, head), group);
    }
  }
  recentring.encode(groups);
}

void recentre_stale_rows(PageRows& pages, const std::vector<bool>& is_stale, std::span<std::byte> elements) {
  const Recentring recentring(pages.format());
  const std::size_t row_bytes = pages.format().dim * size_of(DType::kBF16);
  for (std::size_t head = 0; head < pages.heads(); ++head) {
    std::vector<Group> groups(is_stale.size());
    for (const core::Span& span : pages.spans()) {
      for (std::int64_t position = span.position; position < span.end(); ++position) {
        const auto row = static_cast<std::size_t>(*pages.basis_row(position, head));
        if (is_stale.at(row)) groups[row].push_back({pages.row(position, head), position});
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
    recentring.encode(groups);
  }
}

}  // namespace longfold::file
