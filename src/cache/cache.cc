#include "longfold/cache.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "cache/cache_state.h"
#include "cache/layer_calls.h"
#include "common/numbers.h"
#include "common/text.h"
#include "formats/plain_layout.h"

namespace longfold {
namespace {

using core::require;

/// Decodes one side of a run into consecutive tokens of a [tokens, heads, dim] array, and returns their end.
float* decode_run(core::Backend& backend, const core::SideFormat& format, int heads, const core::Run& run,
                  float* target) {
  constexpr std::size_t kPagesAtOnce = 64;
  std::span<const core::Span> spans = run.spans;
  const core::BasisRows& rows = run.basis(format.side);
  std::vector<std::byte> basis(rows.head(heads, format.dim).offset);
  if (format.basis) backend.download(std::array{core::Location{rows.buffer}}, basis.size(), basis.data());
  const std::size_t head_bytes = backend.head_bytes(format);
  const core::PlainLayout layout(format);
  std::vector<std::byte> pages(std::min(kPagesAtOnce, spans.size()) * heads * head_bytes);
  std::vector<std::byte> plain(layout.head_bytes());
  std::vector<double> vector(format.dim);
  while (!spans.empty()) {
    const auto batch = spans.first(std::min(kPagesAtOnce, spans.size()));
    spans = spans.subspan(batch.size());
    std::vector<core::Location> sources;
    for (const core::Span& span : batch) sources.push_back(span.side(format.side));
    backend.download(sources, heads * head_bytes, pages.data());
    const std::byte* stored = pages.data();
    for (const core::Span& span : batch) {
      for (int head = 0; head < heads; ++head, stored += head_bytes) {
        backend.to_plain(format, stored, plain.data());
        for (int token = 0; token < span.count; ++token) {
          layout.decode_token(plain.data(), token, vector);
          layout.add_basis_row(plain.data(), token, basis.data() + rows.head(head, format.dim).offset,
                               span.position + token, vector);
          std::ranges::transform(vector, target + (std::ptrdiff_t{token} * heads + head) * format.dim, core::saturated);
        }
      }
      target += std::ptrdiff_t{span.count} * heads * format.dim;
    }
  }
  return target;
}

}  // namespace

Sequence::Sequence(std::shared_ptr<core::CacheState> cache)
    : cache_(std::move(cache)), device_rows_(cache_->layer_count()) {
  for (int index = 0; index < cache_->layer_count(); ++index) tables_.emplace_back(cache_->layer("sequence", index));
}

Sequence::Sequence(Sequence&&) noexcept = default;

Sequence& Sequence::operator=(Sequence&& other) noexcept {
  Sequence replaced(std::move(other));
  std::swap(cache_, replaced.cache_);
  std::swap(tables_, replaced.tables_);
  std::swap(device_rows_, replaced.device_rows_);
  return *this;  // The destructor stops any replays before it frees their pages.
}

Sequence::~Sequence() = default;

core::BatchMember Sequence::member(std::string_view operation, int layer, std::int64_t tokens) const {
  cache_->layer(operation, layer);
  return {&tables_[layer], tokens, &device_rows_[layer]};
}

void Sequence::catch_up() const {
  for (int layer = 0; layer < cache_->layer_count(); ++layer) member("", layer, 0).current_table();
}

void Sequence::give_up_reservations() noexcept {
  for (const auto& row : device_rows_) {
    if (row) row->give_up();
  }
}

void Sequence::append(int layer, const Tensor& keys, const Tensor& values, std::span<const std::int64_t> token_ids) {
  core::append({*cache_, layer, std::array{member("append", layer, keys.shape()[0])}}, keys, values, token_ids);
}

Attention Sequence::attend(int layer, const Tensor& queries, const AttendOptions& options) const {
  return core::attend({*cache_, layer, std::array{member("attend", layer, queries.shape()[0])}}, queries, options);
}

Attention Sequence::step(int layer, const Tensor& queries, const Tensor& keys, const Tensor& values,
                         const ScoreOptions& options, std::span<const std::int64_t> token_ids) {
  return core::step({*cache_, layer, std::array{member("step", layer, keys.shape()[0])}}, queries, keys, values,
                    options, token_ids);
}

KeysAndValues Sequence::read(int layer) const {
  const core::Layer& config = cache_->layer("read", layer);
  const core::PageTable& table = member("read", layer, 0).current_table();
  const int heads = config.cold->heads();
  const auto decode = [&](core::SideFormat core::PageFormat::* side) {
    const std::int64_t tokens = table.length() - table.first_position();
    Tensor decoded = Tensor::empty(DType::kF32, {tokens, heads, (config.cold->format().*side).dim});
    auto* next = reinterpret_cast<float*>(decoded.data());
    for (const core::Run& run : table.runs()) {
      next = decode_run(*config.device.backend(), run.format->*side, heads, run, next);
    }
    return decoded;
  };
  return {decode(&core::PageFormat::keys), decode(&core::PageFormat::values)};
}

std::int64_t Sequence::length(int layer) const {
  const core::BatchMember found = member("length", layer, 0);
  return *found.row ? (*found.row)->length(*found.table) : found.table->length();
}

Sequence Sequence::fork() const {
  catch_up();
  Sequence copy(cache_);
  copy.tables_ = tables_;
  return copy;
}

void Sequence::truncate(std::int64_t length) {
  catch_up();
  const std::int64_t longest = std::ranges::max_element(tables_, {}, &core::PageTable::length)->length();
  require(length >= 0 && length <= longest, "truncate: length must be from 0 to the sequence's ", longest, ", not ",
          length);
  for (std::size_t layer = 0; layer < tables_.size(); ++layer) {
    const core::PageTable& table = tables_[layer];
    require(length == 0 || length >= table.length() || table.serves(length), "truncate: going back to ", length,
            " tokens needs keys that the window has dropped; layer ", layer, " starts at ", table.first_position());
  }
  for (core::PageTable& table : tables_) table.prepare_truncation();
  give_up_reservations();
  for (core::PageTable& table : tables_) table.truncate(length);
  for (const auto& row : device_rows_) {
    if (row) row->note_truncation();
  }
}

void Sequence::reserve(std::int64_t steps) {
  constexpr int kMost = core::Reservation::kMaxSteps;
  require(steps >= 0 && steps <= kMost, "reserve: steps must be from 0 to ", kMost, ", not ", steps);
  for (int index = 0; index < cache_->layer_count(); ++index) member("reserve", index, 0).prepare_change();
  std::map<core::DeviceTables*, core::Patches> patches;
  std::vector<core::DeviceRow::Listed> fresh;
  for (int index = 0; index < cache_->layer_count() && steps > 0; ++index) {
    const core::Layer& layer = cache_->layer("reserve", index);
    core::DeviceTables* device = layer.device.backend()->device_tables();
    require(device != nullptr, "reserve: it serves CUDA graphs, but layer ", index, " is on ", layer.device.info().id);
    require(layer.basis_rows == 0, "reserve: layer ", index, " has a basis format, whose rows the host must plan");
    core::require_room("reserve", tables_[index], steps);
    if (device->is_capturing()) throw DeviceError("reserve: it must come before the capture of a CUDA graph");
    cache_->arm_fault_flag(layer);
    core::DeviceRow& row = member("reserve", index, 0).device_row(layer);
    fresh.push_back(row.reserve(patches.try_emplace(device, *device).first->second, layer, tables_[index],
                                static_cast<int>(steps), core::DeviceRow::Steps::kReplayed));
  }
  give_up_reservations();
  for (auto& [device, of_device] : patches) of_device.send();
  for (std::size_t index = 0; index < fresh.size(); ++index) device_rows_[index]->begin(std::move(fresh[index]));
  for (auto& [device, of_device] : patches)
    device->wait_for_replays();  // So that they find all this done, on any stream.
}

Cache Sequence::cache() const { return Cache(cache_); }

Cache::Cache(const CacheOptions& options) : state_(std::make_shared<core::CacheState>(options)) {}

Sequence Cache::sequence() const { return Sequence(state_); }

std::vector<core::BatchMember> Cache::members(std::string_view operation, int layer,
                                              std::span<const BatchEntry> batch) const {
  state_->layer(operation, layer);
  std::vector<core::BatchMember> found;
  found.reserve(batch.size());
  for (const auto& [sequence, tokens] : batch) {
    require(sequence.cache_ == state_, operation, ": sequence ", found.size(),
            " of the batch belongs to another cache");
    found.push_back({&sequence.tables_[layer], tokens, &sequence.device_rows_[layer]});
  }
  return found;
}

void Cache::append(int layer, std::span<const BatchEntry> batch, const Tensor& keys, const Tensor& values,
                   std::span<const std::int64_t> token_ids) const {
  core::append({*state_, layer, members("append", layer, batch)}, keys, values, token_ids);
}

Attention Cache::attend(int layer, std::span<const BatchEntry> batch, const Tensor& queries,
                        const AttendOptions& options) const {
  return core::attend({*state_, layer, members("attend", layer, batch)}, queries, options);
}

Attention Cache::step(int layer, std::span<const BatchEntry> batch, const Tensor& queries, const Tensor& keys,
                      const Tensor& values, const ScoreOptions& options,
                      std::span<const std::int64_t> token_ids) const {
  return core::step({*state_, layer, members("step", layer, batch)}, queries, keys, values, options, token_ids);
}

std::size_t Cache::nbytes() const { return state_->sum_over_pools(&core::PagePool::used_bytes); }

std::size_t Cache::reserved_bytes() const { return state_->sum_over_pools(&core::PagePool::reserved_bytes); }

std::optional<std::size_t> Cache::max_bytes(int layer) const {
  const core::Layer& found = state_->layer("max_bytes", layer);
  if (!state_->options().capacity) return std::nullopt;
  return found.sum_over_pools(&core::PagePool::most_bytes);
}

const Device& Cache::device(int layer) const { return state_->layer("device", layer).device; }

void Cache::check() const { state_->check(); }

}  // namespace longfold
