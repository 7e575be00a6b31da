#include "backends/webgpu/runtime/shader.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "formats/key_gains.h"
#include "formats/quad_layout.h"

namespace longfold::webgpu {

Shader::Shader(std::string_view operation, int reads, int writes)
    : operation_(operation), reads_(reads), writes_(writes), files_{"lib/common.wgsl", operation} {}

Shader& Shader::bind_slabs(std::size_t slabs, bool writes_pages) {
  slabs_ = slabs;
  writes_pages_ = writes_pages;
  if (slabs == 1) return include(writes_pages ? "slabs/write_one.wgsl" : "slabs/read_one.wgsl");
  return define("SLABS", slabs).include(writes_pages ? "slabs/write_many.wgsl" : "slabs/read_many.wgsl");
}

Shader& Shader::without_tables() {
  has_tables_ = false;
  return *this;
}

Shader& Shader::include(std::string_view path) {
  if (std::ranges::find(files_, path) == files_.end()) files_.push_back(path);
  return *this;
}

Shader& Shader::begin_with(std::string_view directive) {
  header_.insert(0, directive);
  return *this;
}

std::string Shader::literal(float value) {
  std::array<char, 32> digits{};
  return std::string(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr) + "f";
}

Shader& Shader::define_as(std::string_view name, const std::string& value) {
  header_.append("const ").append(name).append(" = ").append(value).append(";\n");
  return *this;
}

Shader& Shader::define_quantizer(const std::string& prefix, const core::SideFormat& format, std::size_t unit_bytes) {
  const core::QuadLayout layout(format);
  const std::span<const core::Stage> stages = format.stages();
  const auto define_pair = [&](const char* name, const auto& of_stage) {
    define(prefix + name, std::vector{of_stage(0), of_stage(stages.size() - 1)});
  };
  define_pair("BITS", [&](std::size_t s) { return stages[s].grid.bits; });
  define_pair("UNIFORM", [&](std::size_t s) { return stages[s].grid.uniform; });
  define_pair("NEVER_CLIPS", [&](std::size_t s) { return stages[s].grid.never_clips; });
  define_pair("STEP_COUNT", [&](std::size_t s) { return stages[s].grid.steps.size(); });
  define_pair("FIT", [&](std::size_t s) { return stages[s].fit; });
  define_pair("LOW", [&](std::size_t s) { return layout.stages[s].low.offset / unit_bytes; });
  define_pair("HIGH", [&](std::size_t s) { return layout.stages[s].high.offset / unit_bytes; });
  define_pair("SCALES", [&](std::size_t s) { return layout.stages[s].scales_offset / unit_bytes; });

  // These are the first stage's. A second stage keeps only signs, for which any step does.
  std::vector<std::uint8_t> levels = stages[0].grid.levels;
  std::vector<float> steps = stages[0].grid.steps;
  levels.resize(16);
  steps.resize(8, 1);
  return define(prefix + "LEVELS", levels)
      .define(prefix + "STEPS", steps)
      .define(prefix + "STAGES", stages.size())
      .define(prefix + "CENTRED", format.is_centred())
      .define(prefix + "TAIL", layout.tail_offset / unit_bytes);
}

Shader& Shader::define_gains(const std::string& prefix, const core::SideFormat& keys, std::size_t unit_bytes) {
  const core::GainTable& table = keys.gain_table();
  return define(prefix + "GAINS", (core::QuadLayout(keys).tail_offset + keys.gains_offset()) / unit_bytes)
      .define("GAIN_BITS", table.bits)
      .define("GAIN_STEP", table.step)
      .define("GAINS_BELOW_ONE", -table.lowest);
}

std::string Shader::source() const {
  std::string text = header_;
  for (const std::string_view path : files_) text += wgsl_file(path);
  return text;
}

}  // namespace longfold::webgpu
