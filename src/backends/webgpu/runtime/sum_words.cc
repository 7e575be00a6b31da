// The host side of ops/sum_words.wgsl.
#include "backends/webgpu/runtime/context.h"

namespace longfold::webgpu {

void sum_words(Context& context, const core::SumCall& call) {
  constexpr std::size_t kWorkgroupBytes = std::size_t{64} << 10;
  context.run([&] {
    const Pipeline& pipeline = context.pipelines.get(ShaderKey("sum_words"), [&] {
      return Shader("ops/sum_words.wgsl", 1, 1).define("WORKGROUP_BYTES", kWorkgroupBytes);
    });
    context.stream.begin_dispatch(0, static_cast<std::int64_t>(call.bytes));
    context.stream.dispatch(
        0U, {pipeline, {handle_of(&call.words), handle_of(&call.sum)}, {call.bytes / kWorkgroupBytes, 1}});
  });
}

}  // namespace longfold::webgpu
