// longfold._core: the C++ API as it is, with arrays passed without a copy. The package around it makes it pleasant.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <utility>

#include "longfold/cache.h"
#include "longfold/error.h"

namespace nb = nanobind;

namespace longfold {
namespace {

constexpr nb::dlpack::dtype kF16{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
constexpr nb::dlpack::dtype kBF16{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};

/// A view of an argument: a `Tensor`, anything with DLPack or a buffer, or a 1-tuple of the bits of a bf16 array.
class Argument {
 public:
  Argument(const char* name, nb::handle object) {
    if (nb::isinstance<Tensor>(object)) {
      tensor_ = nb::cast<Tensor>(object);
      return;
    }
    const auto refusal = [&](const char* reason) { return nb::type_error((std::string(name) + reason).c_str()); };
    const bool is_bits = nb::isinstance<nb::tuple>(object);
    if (!nb::try_cast(is_bits ? nb::object(object[0]) : nb::borrow(object), array_, false)) {
      throw refusal(" could not be read as an array");
    }
    if (array_.device_type() != nb::device::cpu::value) throw refusal(" must be in host memory");
    DType dtype = DType::kF32;
    if (is_bits || array_.dtype() == kBF16) {
      dtype = DType::kBF16;
    } else if (array_.dtype() == kF16) {
      dtype = DType::kF16;
    } else if (array_.dtype() != nb::dtype<float>()) {
      throw refusal(" must be float32, float16 or bfloat16");
    }
    if (array_.ndim() == 0) throw InvalidArgument(std::string(name) + " is a scalar, not an array");
    tensor_ = Tensor::view(array_.data(), dtype, {array_.shape_ptr(), array_.shape_ptr() + array_.ndim()},
                           {array_.stride_ptr(), array_.stride_ptr() + array_.ndim()});
  }

  const Tensor& operator*() const { return tensor_; }

 private:
  nb::ndarray<nb::ro> array_;
  Tensor tensor_;
};

template <typename Framework>
nb::object share(const Tensor& tensor, nb::dlpack::dtype bf16) {
  if (tensor.device()) return share<Framework>(tensor.to_host(), bf16);
  const nb::capsule owner(new Tensor(tensor), [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  nb::dlpack::dtype dtype = tensor.dtype() == DType::kF16 ? kF16 : bf16;
  if (tensor.dtype() == DType::kF32) dtype = nb::dtype<float>();
  return nb::ndarray<Framework>(tensor.data(), shape.size(), shape.data(), owner, nullptr, dtype).cast();
}

/// Calls run without the GIL, so threads that share a sequence take turns.
class SharedSequence {
 public:
  explicit SharedSequence(Sequence sequence) : sequence_(std::move(sequence)) {}

  template <typename Call>
  auto with(const Call& call) {
    const nb::gil_scoped_release release;
    const std::scoped_lock lock(mutex_);
    return call(sequence_);
  }

 private:
  std::mutex mutex_;
  Sequence sequence_;
};

using LayerTuple = std::tuple<std::string, std::string, std::optional<std::int64_t>, Device>;

void bind_device(nb::module_& module) {
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("id", &DeviceInfo::id)
      .def_ro("backend", &DeviceInfo::backend)
      .def_ro("name", &DeviceInfo::name)
      .def_ro("is_software", &DeviceInfo::is_software);
  module.def("devices", &devices);
  nb::class_<Device>(module, "Device")
      .def(nb::init<std::string_view>())
      .def_prop_ro("info", &Device::info)
      .def("time", &Device::time)
      .def("upload", [](const Device& device, nb::handle array) { return (*Argument("array", array)).to(device); });
  nb::class_<Tensor>(module, "Tensor")
      .def("numpy", [](const Tensor& tensor) { return share<nb::numpy>(tensor, nb::dtype<std::uint16_t>()); })
      .def("dlpack", [](const Tensor& tensor) { return share<nb::array_api>(tensor, kBF16); });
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
             return nb::bytearray(codes.data(), codes.size());
           })
      .def(
          "decode",
          [](const Codec& codec, const nb::ndarray<const std::uint8_t, nb::c_contig, nb::device::cpu>& codes) {
            return codec.decode(std::as_bytes(std::span(codes.data(), codes.size())));
          },
          nb::call_guard<nb::gil_scoped_release>());
}

void bind_sequence(nb::module_& module) {
  using Float = std::optional<float>;
  nb::class_<SharedSequence>(module, "Sequence")
      .def("append",
           [](SharedSequence& self, int layer, nb::handle k, nb::handle v) {
             const Argument keys("k", k);
             const Argument values("v", v);
             self.with([&](Sequence& sequence) { sequence.append(layer, *keys, *values); });
           })
      .def("attend",
           [](SharedSequence& self, int layer, nb::handle q, bool causal, std::optional<std::int64_t> position,
              Float scale, Float softcap, std::vector<float> sink_logits, bool return_lse) {
             const Argument queries("q", q);
             const AttendOptions options{{scale, softcap, std::move(sink_logits), return_lse}, causal, position};
             Attention result =
                 self.with([&](Sequence& sequence) { return sequence.attend(layer, *queries, options); });
             return std::tuple(std::move(result.out), std::move(result.lse));
           })
      .def("step",
           [](SharedSequence& self, int layer, nb::handle q, nb::handle k, nb::handle v, Float scale, Float softcap,
              std::vector<float> sink_logits, bool return_lse) {
             const Argument queries("q", q);
             const Argument keys("k", k);
             const Argument values("v", v);
             const ScoreOptions options{scale, softcap, std::move(sink_logits), return_lse};
             Attention result =
                 self.with([&](Sequence& sequence) { return sequence.step(layer, *queries, *keys, *values, options); });
             return std::tuple(std::move(result.out), std::move(result.lse));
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
      .def("truncate", [](SharedSequence& self, std::int64_t length) {
        self.with([&](Sequence& sequence) { sequence.truncate(length); });
      });
}

void bind_cache(nb::module_& module) {
  nb::class_<Cache>(module, "Cache")
      .def("__init__",
           [](Cache* self, const std::vector<LayerTuple>& layers, int kv_heads, int head_dim,
              std::optional<int> value_dim, std::string_view dtype, std::int64_t hot_tokens, std::int64_t exact_prefix,
              std::uint64_t seed) {
             CacheOptions options{{},         kv_heads,     head_dim, value_dim, parse_dtype(dtype),
                                  hot_tokens, exact_prefix, seed};
             for (const auto& [keys, values, window, device] : layers) {
               options.layers.push_back({parse_format(keys), parse_format(values), window, device});
             }
             new (self) Cache(options);
           })
      .def("sequence", [](const Cache& cache) { return std::make_unique<SharedSequence>(cache.sequence()); })
      .def_prop_ro("nbytes", &Cache::nbytes)
      .def_prop_ro("reserved_bytes", &Cache::reserved_bytes)
      .def("device", &Cache::device)
      .def("check", &Cache::check, nb::call_guard<nb::gil_scoped_release>());
}

void translate(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const InvalidArgument& invalid) {
    PyErr_SetString(PyExc_ValueError, invalid.what());
  } catch (const OutOfMemory& exhausted) {
    PyErr_SetString(PyExc_MemoryError, exhausted.what());
  }
}

}  // namespace
}  // namespace longfold

NB_MODULE(_core, module) {
  nb::register_exception_translator(longfold::translate);
  const nb::exception<longfold::DeviceError> device_error(module, "DeviceError", PyExc_RuntimeError);
  longfold::bind_device(module);
  longfold::bind_codec(module);
  longfold::bind_sequence(module);
  longfold::bind_cache(module);
}
