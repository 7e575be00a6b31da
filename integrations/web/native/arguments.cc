#include "arguments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>

#include "longfold/webgpu.h"
#include "webgpu_objects.h"

namespace longfold::web {
namespace {

constexpr double kLargestExactNumber = 0x1p53;

std::map<int, Object>& objects() {
  static auto* const all = new std::map<int, Object>();
  return *all;
}

/// A typed array's class, and the types that it can hold. The first is the default.
struct ArrayKind {
  std::string_view name;
  DType dtype;
  DType other;
};
constexpr std::array<ArrayKind, 6> kArrayKinds{{{"Float32Array", DType::kF32, DType::kF32},
                                                {"Float16Array", DType::kF16, DType::kF16},
                                                {"Uint16Array", DType::kF16, DType::kBF16},
                                                {"Int8Array", DType::kI8, DType::kI8},
                                                {"Uint8Array", DType::kBool, DType::kU8},
                                                {"Int32Array", DType::kI32, DType::kI32}}};

bool is_typed_array(const val& value) { return val::global("ArrayBuffer").call<bool>("isView", value); }

val array_of(const Shape& numbers) {
  val array = val::array();
  for (const std::int64_t number : numbers) array.call<void>("push", static_cast<double>(number));
  return array;
}

}  // namespace

val keep(Object object) {
  static int last = 0;
  objects().emplace(++last, std::move(object));
  return val(last);
}

void release(int id) { objects().erase(id); }

Value Value::operator[](const char* member) const {
  require(is_given(), "is missing");
  return {value_[member], operation_, name_ + "." + member};
}

std::vector<Value> Value::entries() const {
  require(value_.isArray() || is_typed_array(value_), "must be an array");
  std::vector<Value> all;
  for (int index = 0, count = (*this)["length"].as<int>(); index < count; ++index) {
    all.emplace_back(value_[index], operation_, name_ + "[" + std::to_string(index) + "]");
  }
  return all;
}

Object& Value::any_object() const {
  const auto found = value_.isNumber() ? objects().find(value_.as<int>()) : objects().end();
  require(found != objects().end(), "has been disposed of, or is none of Longfold's objects");
  return found->second;
}

std::int64_t Value::whole_number(double least, double most) const {
  const auto number = as<double>();
  require(std::trunc(number) == number, "must be a whole number, not ", number);
  require(number >= least && number <= most, "is ", number, ", which is out of range");
  return static_cast<std::int64_t>(number);
}

void Value::read(bool& target) const {
  require(value_.isTrue() || value_.isFalse(), "must be true or false");
  target = value_.isTrue();
}

void Value::read(double& target) const {
  require(value_.isNumber(), is_given() ? "must be a number" : "is missing");
  target = value_.as<double>();
}

void Value::read(int& target) const { target = static_cast<int>(whole_number(-0x1p31, 0x1p31 - 1)); }
void Value::read(std::size_t& target) const { target = whole_number(0, std::numeric_limits<std::size_t>::max()); }
void Value::read(std::int64_t& target) const { target = whole_number(-kLargestExactNumber, kLargestExactNumber); }
void Value::read(std::uint64_t& target) const { target = whole_number(0, kLargestExactNumber); }

void Value::read(std::string& target) const {
  require(value_.isString(), is_given() ? "must be a string" : "is missing");
  target = value_.as<std::string>();
}

void Value::read(DType& target) const {
  const auto name = as<std::string>();
  for (const DType dtype : {DType::kI8, DType::kBool, DType::kU8, DType::kI32}) {
    target = dtype;
    if (name_of(dtype) == name) return;
  }
  target = parse_dtype(name);
}

void Value::read(Rope& target) const {
  require(value_.typeOf().as<std::string>() == "object", "must be an object");
  Arguments members("rope", value_);
  members["theta"].set(target.theta);
  members["rotaryDim"].set(target.rotary_dim);
  members["interleaved"].set(target.interleaved);
  members["frequencies"].set(target.frequencies);
  members["attentionFactor"].set(target.attention_factor);
  members.refuse_others();
}

Tensor Value::host_tensor() const {
  const val data = value_["data"];
  require(is_typed_array(data), "must be {data, shape} with a typed array, or {buffer, dtype, shape} with a GPUBuffer");
  const auto name = data[val::global("Symbol")["toStringTag"]].as<std::string>();
  const auto kind = std::ranges::find(kArrayKinds, name, &ArrayKind::name);
  require(kind != kArrayKinds.end(), "cannot be a ", name);
  const std::optional given = (*this)["dtype"].optional<DType>();
  require(given || name != "Uint16Array", "is a Uint16Array, so it needs the dtype f16 or bf16");
  const DType dtype = given.value_or(kind->dtype);
  require(dtype == kind->dtype || dtype == kind->other, "is a ", name, ", which cannot hold ", name_of(dtype));

  const auto shape = (*this)["shape"].as<Shape>();
  double size = 1;
  for (const std::int64_t extent : shape) size *= extent < 0 ? NAN : static_cast<double>(extent);
  const auto length = data["length"].as<double>();
  require(!shape.empty() && size == length, "has ", static_cast<std::int64_t>(length), " elements, but the shape ",
          shape);
  Tensor tensor = Tensor::empty(dtype, shape);
  require((*this)["strides"].optional<Shape>().value_or(tensor.strides()) == tensor.strides() &&
              (*this)["offset"].optional<std::int64_t>().value_or(0) == 0,
          "is a typed array, so it must be row-major and have no offset");
  if (length > 0) {
    const val bytes = val::global("Uint8Array").new_(data["buffer"], data["byteOffset"], data["byteLength"]);
    bytes_of(tensor).call<void>("set", bytes);
  }
  return tensor;
}

Tensor Value::tensor(const Device& device) const {
  if (const Value id = (*this)["id"]; id.is_given()) return Value(id.raw(), operation_, name_).object<Tensor>();
  const val buffer = value_["buffer"];
  if (buffer.isUndefined() || is_typed_array(value_)) return host_tensor();
  require(device.info().backend == "webgpu", "is in a GPUBuffer, but the device is ", device.info().id);
  require(buffer.instanceof(val::global("GPUBuffer")), "must have a GPUBuffer as its buffer");
  try {
    return webgpu::view(device, borrow_buffer(buffer).get(), (*this)["dtype"].as<DType>(), (*this)["shape"].as<Shape>(),
                        (*this)["strides"].optional<Shape>().value_or(Shape()),
                        (*this)["offset"].optional<std::int64_t>().value_or(0));
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(core::text(operation_, ": ", name_, " is no valid GPU tensor: ", error.what()));
  }
}

Tensor Value::on(const Device& device) const {
  const Tensor given = tensor(device);
  return given.device() || device.info().backend != "webgpu" ? given : given.to(device);
}

Value Arguments::operator[](const char* name) {
  asked_.emplace_back(name);
  return {object_[name], operation_, name};
}

void Arguments::read_scores(ScoreOptions& options) {
  (*this)["scale"].set(options.scale);
  (*this)["softcap"].set(options.softcap);
  (*this)["sinkLogits"].set(options.sink_logits);
  (*this)["returnLse"].set(options.return_lse);
}

void Arguments::refuse_others() const {
  const val names = val::global("Object").call<val>("keys", object_);
  for (int index = 0, count = names["length"].as<int>(); index < count; ++index) {
    const auto name = names[index].as<std::string>();
    core::require(std::ranges::count(asked_, name) > 0, operation_, ": unknown option '", name, "'");
  }
}

val bytes_of(const Tensor& tensor) {
  const std::size_t bytes = tensor.size() * size_of(tensor.dtype());
  return val(emscripten::typed_memory_view(bytes, reinterpret_cast<const std::uint8_t*>(tensor.data())));
}

val to_js(const Tensor& tensor) {
  val result = val::object();
  result.set("dtype", std::string(name_of(tensor.dtype())));
  result.set("shape", array_of(tensor.shape()));
  if (tensor.device()) {
    result.set("strides", array_of(tensor.strides()));
    result.set("buffer", give_away(webgpu::buffer(tensor)));
  } else {
    result.set("bytes", bytes_of(tensor).call<val>("slice"));
  }
  return result;
}

val to_js(const Attention& result, bool has_lse) {
  val both = val::object();
  both.set("out", to_js(result.out));
  if (has_lse) both.set("lse", to_js(result.lse));
  return both;
}

}  // namespace longfold::web
