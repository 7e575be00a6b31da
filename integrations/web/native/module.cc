// The module's one export, which calls a function by its name, and the functions on devices.
#include <emscripten/bind.h>
#include <malloc.h>

#include <array>
#include <cstdlib>
#include <new>
#include <utility>

#include "arguments.h"
#include "longfold/webgpu.h"
#include "webgpu_objects.h"

namespace longfold::web {
namespace {

/// Counts of bytes have 32 bits here, and must hold this and one more buffer of 1 GiB.
constexpr std::size_t kMostDeviceBytes = 3'000'000'000;

/// Some destructors allocate, such as JSON's. The first allocation that fails gives this up, so that they find room.
void* reserve = nullptr;

void hold_reserve() {
  constexpr std::size_t kReserveBytes = std::size_t{1} << 20;
  if (reserve != nullptr) return;
  reserve = std::malloc(kReserveBytes);
  if (reserve == nullptr) throw std::bad_alloc();
  std::set_new_handler([] {
    std::free(std::exchange(reserve, nullptr));
    throw std::bad_alloc();
  });
}

val open_device(Arguments& arguments) {
  DeviceOptions options{.memory_limit = kMostDeviceBytes};
  arguments["portable"].set(options.portable);
  arguments["maxBufferBytes"].set(options.max_buffer_bytes);
  arguments["maxWorkPerSubmit"].set(options.max_work_per_submit);
  const Value limit = arguments["memoryLimit"];
  limit.set(options.memory_limit);
  limit.require(options.memory_limit <= kMostDeviceBytes, "may be at most ", kMostDeviceBytes);
  const Value target = arguments["target"];
  arguments.refuse_others();
  if (target.raw().isString()) return keep(Device(target.as<std::string>(), options));
  const auto [adapter, device] = wrap_gpu(target.raw());
  return keep(webgpu::adopt(adapter.get(), device.get(), options));
}

val record(Arguments& arguments) {
  const val calls = arguments["calls"].raw();
  webgpu::record(arguments["device"].object<Device>(), wrap_encoder(arguments["encoder"].raw()).get(),
                 [&] { calls(); });
  return val::undefined();
}

val release_object(Arguments& arguments) {
  release(arguments.unlisted("id").as<int>());
  return val::undefined();
}

val heap_bytes(Arguments& /*arguments*/) { return val(mallinfo().uordblks); }

const std::vector<Function>& functions() {
  static const std::vector<Function> all = [] {
    std::vector<Function> list{
        {"openDevice", open_device}, {"record", record}, {"release", release_object}, {"heapBytes", heap_bytes}};
    for (const auto& more : {cache_functions(), operation_functions()})
      list.insert(list.end(), more.begin(), more.end());
    return list;
  }();
  return all;
}

/// `Outcome` in src/native.ts. It takes nothing from the heap, which may be full.
val failure(const char* kind, const char* message, const char* cause = "") {
  val outcome = val::object();
  outcome.set("failure", val(kind));
  outcome.set("message", val::u8string(message));
  outcome.set("cause", val(cause));
  return outcome;
}

/// No C++ exception may reach JavaScript, which could neither read nor free it.
val call(int index, val arguments) try {
  const Function& function = functions().at(index);
  if (function.call != release_object && function.call != heap_bytes) hold_reserve();
  Arguments named(function.name, std::move(arguments));
  val outcome = val::object();
  outcome.set("value", function.call(named));
  return outcome;
} catch (const InvalidArgument& error) {
  return failure("InvalidArgument", error.what());
} catch (const OutOfMemory& error) {
  return failure("OutOfMemory", error.what());
} catch (const std::bad_alloc&) {
  return failure("OutOfMemory", "out of memory: the WebAssembly heap is full");
} catch (const std::length_error&) {
  return failure("OutOfMemory", "out of memory: the call needs more than the WebAssembly heap can hold");
} catch (const DeviceError& error) {
  return failure("DeviceError", error.what());
} catch (const FileError& error) {
  constexpr std::array kCauses{"system", "foreign", "cut", "damaged", "newer", "mismatched"};
  return failure("FileError", error.what(), kCauses.at(static_cast<std::size_t>(error.cause())));
} catch (const std::exception& error) {
  return failure("Error", error.what());
}

val function_names() {
  val names = val::array();
  for (const Function& function : functions()) names.call<void>("push", val(function.name));
  return names;
}

}  // namespace

EMSCRIPTEN_BINDINGS(longfold) {
  emscripten::function("call", &call);
  emscripten::function("functionNames", &function_names);
}

}  // namespace longfold::web
