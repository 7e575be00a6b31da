// The host side of the kernels under wgsl/basis.
#include "backends/webgpu/runtime/context.h"
#include "formats/quad_layout.h"

namespace longfold::webgpu {
namespace {

/// `params.mode` in basis/set_rows.wgsl.
enum class Members : std::uint8_t { kOwn, kSeed, kNearest };

class Learner {
 public:
  Learner(Context& context, const core::BasisCall& call) : context_(context), call_(call), layout_(call.format) {
    const std::size_t token_bytes = sizeof(float) * (call.format.dim + 4);
    workspace_ = context.stream.reserve(context.basis_workspace, token_bytes * call.tokens() * call.heads);
    for (const core::WriteJob& page : call.pages) {
      pages_.push_back(to_entry(page.position, (page.target.offset + layout_.tail_offset) / 4, 0, 0));
    }
  }

  void run() {
    const auto pages = static_cast<int>(call_.pages.size());
    dispatch("basis/unturn.wgsl", 0, pages, pages);
    set_rows(call_.old_rows, call_.keyed_rows, Members::kOwn);
    match(0, call_.keyed_rows);
    set_rows(call_.keyed_rows, call_.rows, Members::kSeed);
    for (int step = 0; step < core::BasisCall::kSteps; ++step) {
      match(call_.keyed_rows, call_.rows);
      set_rows(call_.keyed_rows, call_.rows, Members::kNearest);
    }
    match(call_.keyed_rows, call_.rows);
    for (int first = 0, end = 0; first < pages; first = end) {
      target_ = call_.pages[first].target.buffer;
      while (end < pages && call_.pages[end].target.buffer == target_) ++end;
      dispatch("basis/subtract.wgsl", first, end, end - first);
    }
  }

 private:
  void set_rows(int first, int end, Members members) {
    dispatch("basis/set_rows.wgsl", first, end, end - first, members);
  }
  void match(int first, int end) { dispatch("basis/match.wgsl", first, end, call_.pages.size()); }

  void dispatch(std::string_view operation, int first, int end, std::size_t workgroups, Members members = {}) {
    struct Params {
      RotaryTable rotary;
      std::uint32_t heads, dim, dtype, is_keys, pages, page_count, head_words, basis_rows, first, end, mode, by_token;
    };
    if (first == end) return;
    const Pipeline& pipeline = context_.pipelines.get(ShaderKey(operation), [&] {
      return Shader(operation, 1, 4)
          .include("basis/learning.wgsl")
          .include("lib/exact_page.wgsl")
          .include("lib/rope.wgsl");
    });
    const core::SideFormat& format = call_.format;
    Tables tables =
        context_.stream.begin_dispatch(RotaryTable::kMaxEntries + pages_.size() + call_.tokens() / 4,
                                       std::int64_t{3} * call_.tokens() * call_.heads * format.dim * (end - first));
    const Params params{
        {tables, format.basis.get()},
        word(call_.heads),
        word(format.dim),
        static_cast<std::uint32_t>(format.dtype),
        word(format.side == core::Side::kKeys),
        tables.add(pages_),
        word(pages_.size()),
        word(layout_.head_bytes / 4),
        word(call_.basis.rows),
        word(first),
        word(end),
        static_cast<std::uint32_t>(members),
        members == Members::kSeed ? tables.add_floats(call_.draws) : tables.add_words(std::as_bytes(call_.own_rows))};
    context_.stream.dispatch(params, {pipeline,
                                      {handle_of(call_.exact), workspace_, handle_of(call_.basis.buffer),
                                       handle_of(call_.residuals), handle_of(target_)},
                                      {word(call_.heads), workgroups}});
  }

  Context& context_;
  const core::BasisCall& call_;
  core::QuadLayout layout_;
  WGPUBuffer workspace_;
  std::vector<TableEntry> pages_;
  const core::Buffer* target_ = call_.pages[0].target.buffer;
};

}  // namespace

void subtract_basis(Context& context, const core::BasisCall& call) { Learner(context, call).run(); }

}  // namespace longfold::webgpu
