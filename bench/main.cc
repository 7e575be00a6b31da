// Times Longfold's kernels on one device. A repetition of Google Benchmark is one round of calls.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <charconv>
#include <iostream>
#include <memory>
#include <sstream>

#include "api/read_probe.h"
#include "common/text.h"
#include "stopwatch.h"

namespace longfold::bench {
namespace {

constexpr int kRounds = 15;

void print_help() {
  std::cout << "longfold_bench [--device=auto] [--tokens=N] [--formats=f16,int8,int4,tq4] [--rotation_mib=512]\n";
  benchmark::PrintDefaultHelp();
}

std::int64_t parse_count(std::string_view flag, std::string_view text, std::int64_t least, std::int64_t most) {
  std::int64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  core::require(error == std::errc() && end == text.data() + text.size() && count >= least && count <= most, flag,
                " must be from ", least, " to ", most, ", not '", text, "'");
  return count;
}

Settings parse_settings(std::span<char*> arguments) {
  Settings settings;
  std::string device = "auto";
  for (const std::string_view argument : arguments) {
    const std::string_view flag = argument.substr(0, argument.find('='));
    const std::string value(argument.substr(std::min(flag.size() + 1, argument.size())));
    if (flag == "--device") {
      device = value;
    } else if (flag == "--tokens") {
      settings.tokens = parse_count(flag, value, 64, 1 << 20);
    } else if (flag == "--rotation_mib") {
      settings.rotation_bytes = parse_count(flag, value, 1, 1 << 16) << 20;
    } else {
      core::require(flag == "--formats", "unknown argument '", argument, "'; see --help");
      settings.formats.clear();
      std::istringstream names(value + ",");
      for (std::string name; std::getline(names, name, ',');) settings.formats.push_back(parse_format(name));
    }
  }
  settings.device = Device(device);
  return settings;
}

/// In bytes a second.
std::optional<double> read_bandwidth(const Settings& settings) try {
  const ReadProbe probe(settings.device, 2 * settings.rotation_bytes);
  probe.check();
  Stopwatch stopwatch(settings.device, {.call = [&](int /*copy*/) { probe.read(); }});
  std::vector<double> rounds(kRounds);
  std::ranges::generate(rounds, [&] { return stopwatch.round().device; });
  std::ranges::sort(rounds);
  return static_cast<double>(probe.bytes()) / rounds[kRounds / 2];
} catch (const Error& error) {
  std::cerr << "No read bandwidth: " << error.what() << "\n";
  return std::nullopt;
}

/// Keeps one job prepared across its repetitions.
class Runner {
 public:
  Runner(Settings settings, std::optional<double> bandwidth) : settings_(std::move(settings)), bandwidth_(bandwidth) {}

  bool has_failed() const { return has_failed_; }

  void run(benchmark::State& state, const Entry& entry) {
    try {
      if (std::exchange(current_, &entry) != &entry) {
        stopwatch_.reset();  // Its memory comes free first.
        stopwatch_ = std::make_unique<Stopwatch>(settings_.device, entry.prepare());
      }
      if (stopwatch_) {
        while (state.KeepRunning()) record(state, stopwatch_->job(), stopwatch_->round());
        return;
      }
    } catch (const Error& error) {
      failure_ = error.what();
      has_failed_ = true;
      stopwatch_.reset();
    }
    state.SkipWithError(failure_);
  }

 private:
  void record(benchmark::State& state, const Job& job, Stopwatch::Seconds seconds) const {
    state.SetIterationTime(seconds.device);
    state.counters["error"] = job.error;
    if (settings_.on_gpu()) state.counters["host_us"] = 1e6 * seconds.host;
    if (job.flops > 0) state.counters["tflops"] = static_cast<double>(job.flops) / seconds.device / 1e12;
    if (job.bytes == 0) return;
    const double rate = static_cast<double>(job.bytes) / seconds.device;
    state.counters["gb_per_second"] = rate / 1e9;
    if (bandwidth_) state.counters["ceiling_percent"] = 100 * rate / *bandwidth_;
  }

  Settings settings_;
  std::optional<double> bandwidth_;
  const Entry* current_ = nullptr;
  std::unique_ptr<Stopwatch> stopwatch_;
  std::string failure_;
  bool has_failed_ = false;
};

/// One line for a benchmark: its median, or else its only round or its failure.
class MedianReporter final : public benchmark::ConsoleReporter {
 public:
  MedianReporter() : ConsoleReporter(OO_Tabular) {}

  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      const bool has_no_median = run.repetition_index == 0 && (run.repetitions == 1 || !run.skip_message.empty());
      if (run.aggregate_name == "median" || has_no_median) ConsoleReporter::ReportRuns({run});
    }
  }
};

int run(std::vector<char*> arguments) {
  std::string default_rounds = core::text("--benchmark_repetitions=", kRounds);
  arguments.insert(arguments.begin() + 1, default_rounds.data());
  auto count = static_cast<int>(arguments.size());
  benchmark::Initialize(&count, arguments.data(), print_help);
  const Settings settings = parse_settings(std::span(arguments).subspan(1, count - 1));

  const std::optional<double> bandwidth = read_bandwidth(settings);
  benchmark::AddCustomContext("device", settings.device.info().name);
  if (bandwidth) benchmark::AddCustomContext("read_gb_per_second", core::text(*bandwidth / 1e9));

  std::vector<Entry> entries = attention_entries(settings);
  std::ranges::move(delta_rule_entries(settings), std::back_inserter(entries));
  Runner runner(settings, bandwidth);
  for (const Entry& entry : entries) {
    benchmark::RegisterBenchmark(entry.name, [&](benchmark::State& state) { runner.run(state, entry); })
        ->Iterations(1)
        ->UseManualTime()
        ->Unit(benchmark::kMicrosecond);
  }
  MedianReporter reporter;
  const std::size_t matches = benchmark::RunSpecifiedBenchmarks(&reporter);
  benchmark::Shutdown();
  return matches == 0 || runner.has_failed() ? 1 : 0;
}

}  // namespace
}  // namespace longfold::bench

int main(int argc, char** argv) try {
  return longfold::bench::run({argv, argv + argc});
} catch (const std::exception& error) {
  std::cerr << "longfold_bench: " << error.what() << "\n";
  return 1;
}
