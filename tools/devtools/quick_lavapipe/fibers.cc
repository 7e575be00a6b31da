// Lavapipe runs each subgroup as a coroutine, which a barrier suspends. LLVM compiles a coroutine by copying it three
// times, and keeps its variables in memory. With a stack for each subgroup, a barrier is just a call.
#include <sys/mman.h>

#include <cstddef>
#include <cstdlib>
#include <deque>
#include <functional>
#include <vector>

#include "llvm.h"
#include "quick_lavapipe.h"

#ifdef __x86_64__

/// Leaves this stack, whose top goes to `from`, for another. `swapcontext` would make a system call each time.
/// It ends with a jump, since the CPU would mispredict a return.
extern "C" void switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace {

constexpr std::size_t kStackWords = 1 << 20;
constexpr std::size_t kStackBytes = kStackWords * sizeof(void*);
constexpr int kSavedRegisters = 6;

struct Fiber {
  Fiber() {
    if (stack == MAP_FAILED) std::abort();
  }
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber() { munmap(stack, kStackBytes); }

  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  void* top = nullptr;
  void* callers_top = nullptr;
  void (*body)(void*) = nullptr;
  void* arguments = nullptr;
  bool is_done = false;
};

// A thread runs one workgroup at a time, and starts all of its subgroups before it asks whether one is done.
thread_local std::deque<Fiber> fibers;
thread_local std::size_t started = 0;
thread_local Fiber* running = nullptr;

void resume(Fiber* fiber) {
  running = fiber;
  switch_stacks(&fiber->callers_top, fiber->top);
}

void suspend() { switch_stacks(&running->top, running->callers_top); }

void run() {
  running->body(running->arguments);
  running->is_done = true;
  suspend();
}

Fiber* start(void (*body)(void*), void* arguments) {
  if (started == fibers.size()) fibers.emplace_back();
  Fiber& fiber = fibers[started++];
  // The stacks are staggered, or all would compete for the same lines of the cache.
  void** const return_address = static_cast<void**>(fiber.stack) + kStackWords - 40 * started;
  *return_address = reinterpret_cast<void*>(run);
  fiber.top = static_cast<void*>(return_address - kSavedRegisters);
  fiber.body = body;
  fiber.arguments = arguments;
  fiber.is_done = false;
  resume(&fiber);
  return &fiber;
}

bool is_done(const Fiber* fiber) {
  started = 0;
  return fiber->is_done;
}

/// Shaders from the disk's cache need these too.
[[gnu::constructor]] void offer_to_shaders() {
  LLVMAddSymbol("start_fiber", reinterpret_cast<void*>(start));
  LLVMAddSymbol("suspend_fiber", reinterpret_cast<void*>(suspend));
  LLVMAddSymbol("resume_fiber", reinterpret_cast<void*>(resume));
  LLVMAddSymbol("fiber_is_done", reinterpret_cast<void*>(is_done));
}

class Rewriter {
 public:
  explicit Rewriter(void* module) : module_(module) {}
  Rewriter(const Rewriter&) = delete;
  Rewriter& operator=(const Rewriter&) = delete;
  ~Rewriter() { LLVMDisposeBuilder(builder_); }

  /// The shader's arguments reach its new stack as one struct.
  void start_in_fiber(void* shader) {
    std::vector<void*> types(LLVMCountParams(shader));
    for (unsigned i = 0; i < types.size(); ++i) types[i] = LLVMTypeOf(LLVMGetParam(shader, i));
    void* const pack_type = LLVMStructTypeInContext(context_, types.data(), types.size(), 0);
    const auto member = [&](void* pack, unsigned i) { return LLVMBuildStructGEP2(builder_, pack_type, pack, i, ""); };
    void* const body = LLVMAddFunction(module_, "fiber_body", LLVMFunctionType(void_, &pointer_, 1, 0));

    replace_calls(LLVMGetValueName(shader), [&](void* call) {
      void* const caller = LLVMGetBasicBlockParent(LLVMGetInstructionParent(call));
      LLVMPositionBuilderBefore(builder_, LLVMGetFirstInstruction(LLVMGetEntryBasicBlock(caller)));
      void* const pack = LLVMBuildAlloca(builder_, pack_type, "");
      LLVMPositionBuilderBefore(builder_, call);
      for (unsigned i = 0; i < types.size(); ++i) LLVMBuildStore(builder_, LLVMGetOperand(call, i), member(pack, i));
      return build_call("start_fiber", pointer_, {body, pack});
    });

    LLVMPositionBuilderAtEnd(builder_, LLVMAppendBasicBlockInContext(context_, body, ""));
    std::vector<void*> arguments(types.size());
    for (unsigned i = 0; i < types.size(); ++i) {
      arguments[i] = LLVMBuildLoad2(builder_, types[i], member(LLVMGetParam(body, 0), i), "");
    }
    LLVMBuildCall2(builder_, LLVMGlobalGetValueType(shader), shader, arguments.data(), arguments.size(), "");
    LLVMBuildRetVoid(builder_);
  }

  void replace_intrinsics() {
    // After a suspension, 0 leads on through the shader, and -1 leads to its return.
    replace_calls("llvm.coro.suspend", [&](void* call) {
      const bool is_final = LLVMIsNull(LLVMGetOperand(call, 1)) == 0;
      if (is_final) return LLVMConstAllOnes(LLVMTypeOf(call));
      build_call("suspend_fiber", void_, {});
      return LLVMConstNull(LLVMTypeOf(call));
    });
    replace_calls("llvm.coro.resume",
                  [&](void* call) { return build_call("resume_fiber", void_, {LLVMGetOperand(call, 0)}); });
    replace_calls("llvm.coro.done",
                  [&](void* call) { return build_call("fiber_is_done", LLVMTypeOf(call), {LLVMGetOperand(call, 0)}); });
    for (const char* name : {"llvm.coro.destroy", "llvm.coro.end"}) replace_calls(name, [](void*) { return nullptr; });
    for (const char* name : {"llvm.coro.begin", "llvm.coro.size.i32", "llvm.coro.id"}) {
      replace_calls(name, [](void* call) { return LLVMConstNull(LLVMTypeOf(call)); });
    }
  }

 private:
  /// `build` puts what it likes before each call of the function, and returns the new result if there is one.
  void replace_calls(const char* name, const std::function<void*(void* call)>& build) {
    void* const function = LLVMGetNamedFunction(module_, name);
    while (function != nullptr && LLVMGetFirstUse(function) != nullptr) {
      void* const call = LLVMGetUser(LLVMGetFirstUse(function));
      LLVMPositionBuilderBefore(builder_, call);
      if (void* const result = build(call)) LLVMReplaceAllUsesWith(call, result);
      LLVMInstructionEraseFromParent(call);
    }
  }

  void* build_call(const char* name, void* result_type, std::vector<void*> pointers) {
    std::vector<void*> types(pointers.size(), pointer_);
    void* const type = LLVMFunctionType(result_type, types.data(), types.size(), 0);
    void* function = LLVMGetNamedFunction(module_, name);
    if (function == nullptr) function = LLVMAddFunction(module_, name, type);
    return LLVMBuildCall2(builder_, type, function, pointers.data(), pointers.size(), "");
  }

  void* module_;
  void* context_ = LLVMGetModuleContext(module_);
  void* builder_ = LLVMCreateBuilderInContext(context_);
  void* pointer_ = LLVMPointerTypeInContext(context_, 0);
  void* void_ = LLVMVoidTypeInContext(context_);
};

}  // namespace

bool quick_lavapipe::use_fibers(void* module) {
  void* const shader = LLVMGetNamedFunction(module, "cs_co_variant");
  if (shader == nullptr) return false;
  Rewriter rewriter(module);
  rewriter.start_in_fiber(shader);
  rewriter.replace_intrinsics();
  return true;
}

#else

bool quick_lavapipe::use_fibers(void*) { return false; }

#endif
