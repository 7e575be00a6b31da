// The one object of named arguments that each function of the module takes, and the tensors that it returns.
#pragma once

#include <emscripten/val.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/text.h"
#include "longfold/cache.h"
#include "longfold/paged.h"

namespace longfold::web {

using emscripten::val;

/// What JavaScript owns, and names by a number.
using Object = std::variant<Device, Cache, Sequence, PagedKernels, Tensor>;
val keep(Object object);
void release(int id);

/// One argument. Each conversion throws `InvalidArgument`, with the names of the operation and the argument.
class Value {
 public:
  Value(val value, std::string_view operation, std::string name)
      : value_(std::move(value)), operation_(operation), name_(std::move(name)) {}

  const val& raw() const { return value_; }
  bool is_given() const { return !value_.isUndefined() && !value_.isNull(); }
  Value operator[](const char* member) const;
  /// The entries of an array or a typed array.
  std::vector<Value> entries() const;

  /// For numbers, booleans, strings, formats, types, a `Rope`, and vectors of those.
  template <typename T>
  T as() const {
    T result{};
    read(result);
    return result;
  }
  template <typename T>
  std::optional<T> optional() const {
    return is_given() ? std::optional(as<T>()) : std::nullopt;
  }
  /// Leaves `target` at its default if nothing is given.
  template <typename T>
  void set(T& target) const {
    if (is_given()) read(target);
  }

  template <typename T>
  T& object() const {
    T* found = std::get_if<T>(&any_object());
    require(found != nullptr, "is an object of the wrong class");
    return *found;
  }

  /// A copy in the heap of a typed array, a view of a `GPUBuffer`, or a pool.
  Tensor tensor(const Device& device) const;
  /// The same, uploaded if need be. Results lie where the queries lie, and none can be waited for.
  Tensor on(const Device& device) const;
  std::optional<Tensor> optional_tensor(const Device& device) const {
    return is_given() ? std::optional(tensor(device)) : std::nullopt;
  }

  template <typename... Parts>
  void require(bool holds, const Parts&... parts) const {
    core::require(holds, operation_, ": ", name_, " ", parts...);
  }

 private:
  Object& any_object() const;
  Tensor host_tensor() const;
  std::int64_t whole_number(double least, double most) const;

  void read(bool& target) const;
  void read(double& target) const;
  void read(float& target) const { target = static_cast<float>(as<double>()); }
  void read(int& target) const;
  void read(std::size_t& target) const;
  void read(std::int64_t& target) const;
  void read(std::uint64_t& target) const;
  void read(std::string& target) const;
  void read(Format& target) const { target = parse_format(as<std::string>()); }
  void read(DType& target) const;
  void read(Rope& target) const;
  template <typename T>
  void read(std::optional<T>& target) const {
    target = as<T>();
  }
  template <typename T>
  void read(std::vector<T>& target) const {
    for (const Value& entry : entries()) target.push_back(entry.as<T>());
  }

  val value_;
  std::string_view operation_;
  std::string name_;
};

/// Remembers which names were asked for, so that a misspelt option is an error.
class Arguments {
 public:
  Arguments(std::string_view operation, val object) : operation_(operation), object_(std::move(object)) {}

  Value operator[](const char* name);
  /// It takes nothing from the heap.
  val unlisted(const char* name) const { return object_[name]; }
  void read_scores(ScoreOptions& options);
  /// Call it before anything is changed.
  void refuse_others() const;

 private:
  std::string_view operation_;
  val object_;
  std::vector<std::string_view> asked_;
};

/// A row-major host tensor's bytes, valid until the heap next grows.
val bytes_of(const Tensor& tensor);
/// `NativeTensor` in src/tensors.ts. JavaScript owns its memory from then on.
val to_js(const Tensor& tensor);
val to_js(const Attention& result, bool has_lse);

struct Function {
  const char* name;
  val (*call)(Arguments&);
};
std::vector<Function> cache_functions();
std::vector<Function> operation_functions();

}  // namespace longfold::web
