// longfold._core: the C++ API as it is, with arrays passed without a copy. The package around it makes it pleasant.
#include <nanobind/nanobind.h>

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <set>
#include <utility>

#include "api/read_probe.h"
#include "arrays.h"
#include "basis_attention.h"
#include "cache/file/saved_options.h"
#include "delta_rule.h"
#include "errors.h"
#include "longfold/cache.h"
#include "longfold/longfold.h"
#include "paged.h"
#include "pytorch.h"
#include "scores.h"

namespace nb = nanobind;

namespace longfold {
namespace {

using python::Argument;
using python::ScoreTuple;
using python::share;
using python::to_options;

/// Calls run without the GIL, which PyTorch's allocator may ask for under the library's locks. So threads that share a
/// sequence take turns.
class SharedSequence {
 public:
  explicit SharedSequence(Sequence sequence) : sequence_(std::move(sequence)) {}
  SharedSequence(const SharedSequence&) = delete;
  SharedSequence& operator=(const SharedSequence&) = delete;
  /// Freeing pages takes the library's locks, and may wait for a GPU.
  ~SharedSequence() {
    const nb::gil_scoped_acquire acquire;  // The stable ABI cannot ask whether this thread has the GIL.
    std::optional<nb::gil_scoped_release> release;
    if (acquire.is_valid()) release.emplace();
    const Sequence freed = std::move(sequence_);
  }

  template <typename Call>
  auto with(const Call& call) {
    const nb::gil_scoped_release release;
    const std::scoped_lock lock(mutex_);
    return call(sequence_);
  }

  /// For a batch; no counts mean one row each. Locks that must be waited for are taken in one order.
  template <typename Call>
  static auto with_all(const std::vector<SharedSequence*>& members, const std::vector<std::int64_t>& counts,
                       const Call& call) {
    const nb::gil_scoped_release release;
    std::vector<BatchEntry> batch;
    batch.reserve(members.size());
    for (SharedSequence* member : members)
      batch.push_back({member->sequence_, counts.empty() ? 1 : counts.at(batch.size())});
    std::vector<std::unique_lock<std::recursive_mutex>> locks;
    locks.reserve(members.size());
    const auto is_free = [&](SharedSequence* member) {
      return locks.emplace_back(member->mutex_, std::try_to_lock).owns_lock();
    };
    if (!std::ranges::all_of(members, is_free)) {
      locks.clear();
      for (SharedSequence* member : std::set(members.begin(), members.end())) locks.emplace_back(member->mutex_);
    }
    return call(batch);
  }

 private:
  std::recursive_mutex mutex_;  ///< A batch may name a sequence twice.
  Sequence sequence_;
};

using LayerTuple = std::tuple<std::string, std::string, std::optional<std::int64_t>, Device, std::optional<Rope>>;

using Members = std::vector<SharedSequence*>;
using Counts = std::vector<std::int64_t>;
using TokenIds = std::vector<std::int64_t>;

std::tuple<Tensor, Tensor> to_tuple(Attention result) { return {std::move(result.out), std::move(result.lse)}; }

/// Paths come as the file system's bytes, which need not be UTF-8.
std::string to_string(const nb::bytes& path) { return {path.c_str(), path.size()}; }

template <typename Load>
std::tuple<std::unique_ptr<SharedSequence>, Extras> loaded(const nb::bytes& path, const Load& load) {
  const std::string name = to_string(path);
  const nb::gil_scoped_release release;
  Extras extras;
  auto sequence = std::make_unique<SharedSequence>(load(name, &extras));
  return {std::move(sequence), std::move(extras)};
}

void bind_device(nb::module_& module) {
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("id", &DeviceInfo::id)
      .def_ro("backend", &DeviceInfo::backend)
      .def_ro("name", &DeviceInfo::name)
      .def_ro("is_software", &DeviceInfo::is_software);
  module.def("devices", &devices);
  module.def("use_pytorch", &python::use_pytorch);
  module.def("is_plain_cuda_tensor", &python::is_plain_cuda_tensor, nb::arg().none());
  module.def("stamp_of_members", &python::stamp_of_members);
  nb::class_<Device>(module, "Device")
      .def(nb::init<std::string_view>())
      .def_prop_ro("info", &Device::info)
      .def("self_test", &Device::self_test, nb::call_guard<nb::gil_scoped_release>())
      .def("time", &Device::time)
      .def("upload", [](const Device& device, nb::handle array) {
        const Argument source("array", array);
        const nb::gil_scoped_release release;
        return (*source).to(device);
      });
  nb::class_<ReadProbe>(module, "ReadProbe")
      .def(nb::init<const Device&, std::size_t>())
      .def_prop_ro("bytes", &ReadProbe::bytes)
      .def("read", &ReadProbe::read)
      .def("check", &ReadProbe::check);
  nb::class_<Tensor>(module, "Tensor")
      .def("numpy", [](const Tensor& tensor) { return share(tensor, true); })
      .def("pytorch", &python::as_pytorch_tensor)
      .def("dlpack", [](const Tensor& tensor) { return share(tensor, false); });
}

void bind_codec(nb::module_& module) {
  std::vector<std::string_view> names;
  for (const Format format : formats()) names.push_back(name_of(format));
  module.attr("FORMATS") = nb::tuple(nb::cast(names));
  nb::class_<Codec>(module, "Codec")
      .def("__init__", [](Codec* self, std::string_view format, int head_dim,
                          std::uint64_t seed) { new (self) Codec(parse_format(format), head_dim, seed); })
      .def_prop_ro("bytes_per_vector", &Codec::bytes_per_vector)
      .def("encode",
           [](const Codec& codec, nb::handle x) {
             const Argument vectors("x", x);
             std::vector<std::byte> codes;
             {
               const nb::gil_scoped_release release;
               codes = codec.encode(*vectors);
             }
             const Shape& shape = (*vectors).shape();
             return std::tuple(nb::bytearray(codes.data(), codes.size()), Shape(shape.begin(), shape.end() - 1));
           })
      .def(
          "decode",
          [](const Codec& codec, const nb::ndarray<const std::uint8_t, nb::c_contig, nb::device::cpu>& codes) {
            return codec.decode(std::as_bytes(std::span(codes.data(), codes.size())));
          },
          nb::call_guard<nb::gil_scoped_release>());
}

void bind_sequence(nb::module_& module) {
  nb::class_<SharedSequence>(module, "Sequence")
      .def("append",
           [](SharedSequence& self, int layer, nb::handle k, nb::handle v, const TokenIds& ids) {
             const Argument keys("k", k);
             const Argument values("v", v);
             self.with([&](Sequence& sequence) { sequence.append(layer, *keys, *values, ids); });
           })
      .def("attend",
           [](SharedSequence& self, int layer, nb::handle q, bool causal, std::optional<std::int64_t> position,
              const ScoreTuple& scores) {
             const Argument queries("q", q);
             const AttendOptions options{to_options(scores), causal, position};
             return to_tuple(self.with([&](Sequence& sequence) { return sequence.attend(layer, *queries, options); }));
           })
      .def("step",
           [](SharedSequence& self, int layer, nb::handle q, nb::handle k, nb::handle v, const ScoreTuple& scores,
              const TokenIds& ids) {
             const Argument queries("q", q);
             const Argument keys("k", k);
             const Argument values("v", v);
             return to_tuple(self.with([&](Sequence& sequence) {
               return sequence.step(layer, *queries, *keys, *values, to_options(scores), ids);
             }));
           })
      .def("read",
           [](SharedSequence& self, int layer) {
             KeysAndValues stored = self.with([&](Sequence& sequence) { return sequence.read(layer); });
             return std::tuple(std::move(stored.keys), std::move(stored.values));
           })
      .def("length", [](SharedSequence& self,
                        int layer) { return self.with([&](Sequence& sequence) { return sequence.length(layer); }); })
      .def("fork",
           [](SharedSequence& self) {
             return std::make_unique<SharedSequence>(self.with([](Sequence& sequence) { return sequence.fork(); }));
           })
      .def("save",
           [](SharedSequence& self, const nb::bytes& path, const std::map<std::string, nb::object>& arrays) {
             std::deque<Argument> arguments;
             Extras extras;
             for (const auto& [name, array] : arrays)
               extras.emplace(name, *arguments.emplace_back(name.c_str(), array));
             self.with([name = to_string(path), &extras](Sequence& sequence) { sequence.save(name, extras); });
           })
      .def("cache", [](SharedSequence& self) { return self.with([](Sequence& sequence) { return sequence.cache(); }); })
      .def("reserve", [](SharedSequence& self,
                         std::int64_t steps) { self.with([&](Sequence& sequence) { sequence.reserve(steps); }); })
      .def("truncate", [](SharedSequence& self, std::int64_t length) {
        self.with([&](Sequence& sequence) { sequence.truncate(length); });
      });
}

void bind_cache(nb::module_& module) {
  nb::class_<Rope>(module, "Rope").def(nb::init<double, std::optional<int>, bool, std::vector<double>, double>());
  nb::class_<Cache>(module, "Cache")
      .def(
          "__init__",
          [](Cache* self, const std::vector<LayerTuple>& layers, int kv_heads, int head_dim,
             std::optional<int> value_dim, std::optional<std::string_view> dtype, std::int64_t hot_tokens,
             std::int64_t exact_prefix, std::uint64_t seed, std::optional<std::int64_t> max_tokens, int max_sequences) {
            CacheOptions options{{}, kv_heads, head_dim, value_dim, std::nullopt, hot_tokens, exact_prefix, seed};
            if (dtype) options.dtype = parse_dtype(*dtype);
            if (max_tokens) options.capacity = {*max_tokens, max_sequences};
            for (const auto& [keys, values, window, device, rope] : layers) {
              options.layers.push_back({parse_format(keys), parse_format(values), window, device, rope});
            }
            new (self) Cache(options);
          })
      .def("sequence", [](const Cache& cache) { return std::make_unique<SharedSequence>(cache.sequence()); })
      .def("append",
           [](const Cache& cache, int layer, const Members& members, const Counts& counts, nb::handle k, nb::handle v,
              const TokenIds& ids) {
             const Argument keys("k", k);
             const Argument values("v", v);
             SharedSequence::with_all(members, counts,
                                      [&](const auto& batch) { cache.append(layer, batch, *keys, *values, ids); });
           })
      .def("attend",
           [](const Cache& cache, int layer, const Members& members, const Counts& counts, nb::handle q, bool causal,
              const ScoreTuple& scores) {
             const Argument queries("q", q);
             return to_tuple(SharedSequence::with_all(members, counts, [&](const auto& batch) {
               return cache.attend(layer, batch, *queries, {to_options(scores), causal});
             }));
           })
      .def("step",
           [](const Cache& cache, int layer, const Members& members, const Counts& counts, nb::handle q, nb::handle k,
              nb::handle v, const ScoreTuple& scores, const TokenIds& ids) {
             const Argument queries("q", q);
             const Argument keys("k", k);
             const Argument values("v", v);
             return to_tuple(SharedSequence::with_all(members, counts, [&](const auto& batch) {
               return cache.step(layer, batch, *queries, *keys, *values, to_options(scores), ids);
             }));
           })
      .def("load",
           [](const Cache& cache, const nb::bytes& path) {
             return loaded(path, [&](const std::string& name, Extras* extras) { return cache.load(name, extras); });
           })
      .def("measure_error",
           [](const Cache& cache, int layer, nb::handle q, nb::handle k, nb::handle v, const ScoreTuple& scores,
              const TokenIds& ids) {
             const Argument queries("q", q);
             const Argument keys("k", k);
             const Argument values("v", v);
             const nb::gil_scoped_release release;
             return cache.measure_error(layer, *queries, *keys, *values, to_options(scores), ids);
           })
      .def("max_bytes", &Cache::max_bytes)
      .def_prop_ro("nbytes", &Cache::nbytes, nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("reserved_bytes", &Cache::reserved_bytes, nb::call_guard<nb::gil_scoped_release>())
      .def("device", &Cache::device)
      .def("check", &Cache::check, nb::call_guard<nb::gil_scoped_release>());
  module.def("saved_formats", [](const nb::bytes& path) {
    std::vector<std::tuple<std::string_view, std::string_view>> names;
    for (const LayerOptions& layer : file::saved_options(to_string(path)).layers) {
      names.emplace_back(name_of(layer.keys), name_of(layer.values));
    }
    return names;
  });
  module.def("load", [](const nb::bytes& path, const Device& device) {
    return loaded(path, [&](const std::string& name, Extras* extras) { return load(name, device, extras); });
  });
}

void bind_attention(nb::module_& module) {
  module.def("attention", [](nb::handle q, nb::handle k, nb::handle v, std::string layout, bool causal,
                             std::optional<std::int64_t> window, std::optional<Counts> kv_lengths,
                             const nb::dict& arrays, const ScoreTuple& scores, std::optional<Device> device) {
    std::deque<Argument> arguments;
    const auto optional = [&](const char* name) {
      return arrays.contains(name) ? std::optional(*arguments.emplace_back(name, arrays[name])) : std::nullopt;
    };
    const AttentionOptions options{to_options(scores),
                                   std::move(layout),
                                   causal,
                                   window,
                                   optional("mask"),
                                   std::move(kv_lengths),
                                   optional("q_bias"),
                                   optional("k_bias"),
                                   optional("v_bias"),
                                   optional("k_scale"),
                                   optional("v_scale"),
                                   std::move(device)};
    const Argument queries("q", q);
    const Argument keys("k", k);
    const Argument values("v", v);
    const nb::gil_scoped_release release;
    return to_tuple(attention(*queries, *keys, *values, options));
  });
  module.def("merge",
             [](const std::vector<std::tuple<nb::object, nb::object>>& pairs, const std::optional<Device>& device) {
               std::deque<Argument> arguments;
               std::vector<Attention> parts;
               parts.reserve(pairs.size());
               for (const auto& [out, lse] : pairs)
                 parts.push_back({*arguments.emplace_back("outs", out), *arguments.emplace_back("lses", lse)});
               const nb::gil_scoped_release release;
               return to_tuple(merge(parts, device));
             });
}

}  // namespace
}  // namespace longfold

NB_MODULE(_core, module) {
  module.attr("__version__") = longfold_version();
  longfold::python::bind_errors(module);
  longfold::bind_device(module);
  longfold::bind_codec(module);
  longfold::bind_sequence(module);
  longfold::bind_cache(module);
  longfold::bind_attention(module);
  longfold::python::bind_basis_attention(module);
  longfold::python::bind_delta_rule(module);
  longfold::python::bind_paged(module);
}
