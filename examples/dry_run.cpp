// Estimates what finetune would cost on any number of GPUs, or searches for a layout, from a model's config.json alone.
#include <CLI/CLI.hpp>
#include <cctype>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <optional>
#include <string>

#include "dry_run/print.hpp"
#include "lm/folder.hpp"
#include "support/command_line.hpp"
#include "support/run.hpp"

namespace {

using namespace planning;

constexpr Index most_ranks = Index{1} << 16;

// Rough figures for one CPU core that shares memory bandwidth with others.
constexpr Hardware cpu_cores{.is_gpu = false,
                             .flops_per_second = 50e9,
                             .memory_bytes_per_second = 10e9,
                             .kernel_latency = 1e-6,
                             .ranks_per_host = 64,
                             .within_host = {5e9, 2e-6},
                             .between_hosts = {1e9, 30e-6}};

struct Arguments {
  std::string model;
  TrainingOptions layout;
  std::optional<Index> rows, length, rank;
  std::string memory;
  bool searches = false;
  Index ranks = 0;
  std::size_t top = 5;
  std::string device = "cuda";
  std::optional<Index> per_host;
  std::optional<double> tflops, memory_speed, kernel_latency, host_speed, host_latency, network_speed, network_latency;

  void add_to(CLI::App& app) {
    app.add_option("--model", model,
                   "A folder with config.json, or a name in the Hugging Face cache; Llama-3-70B's shape by default");
    layout.add_to(app, most_ranks);
    app.add_option(
           "--batch", rows,
           "Sequences in a step; by default one for each micro-batch and rank along dp, or in a search for each rank")
        ->check(CLI::Range(Index{1}, Index{1} << 20));
    app.add_option("--sequence", length, "Tokens in each; by default 4096, or the model's context if that is shorter")
        ->check(CLI::Range(Index{2}, Index{1} << 24));
    auto* limit = app.add_option("--memory", memory, "What one rank has for tensors, such as 80GiB");
    auto* total = app.add_option("--ranks", ranks, "How many there are; without --search, it sets --dp")
                      ->check(CLI::Range(Index{1}, most_ranks));
    auto* search =
        app.add_flag("--search", searches, "List the fastest layouts that fit; layout flags that are given stay fixed")
            ->needs(limit)
            ->needs(total);
    app.add_option("--top", top, "How many to list")->check(CLI::Range(1, 100))->needs(search)->capture_default_str();
    app.add_option("--rank", rank, "The rank to report; by default the one that needs the most memory")
        ->excludes(search);

    const auto add = [&](const char* name, auto& value, double least, const char* help) {
      app.add_option(name, value, help)->check(CLI::Range(least, 1e9))->group("Hardware, for each rank");
    };
    example::add_device_option(app, device);
    add("--tflops", tflops, 1e-9, "Sustained in large products; for a GPU 600 with --bf16, and else 45");
    add("--memory-speed", memory_speed, 1e-9, "GB/s to its own memory");
    add("--kernel-latency", kernel_latency, 0, "Microseconds for each kernel");
    add("--gpus-per-host", per_host, 1, "Ranks on one host");
    add("--host-speed", host_speed, 1e-9, "GB/s from the others on its host");
    add("--host-latency", host_latency, 0, "Microseconds for a message from them");
    add("--network-speed", network_speed, 1e-9, "GB/s from other hosts");
    add("--network-latency", network_latency, 0, "Microseconds for a message from those");
  }

  Hardware hardware() const {
    Hardware h = device == "cpu" ? cpu_cores : Hardware{};
    if (h.is_gpu && !layout.bf16) h.flops_per_second = 45e12;
    if (tflops) h.flops_per_second = *tflops * 1e12;
    if (memory_speed) h.memory_bytes_per_second = *memory_speed * 1e9;
    if (kernel_latency) h.kernel_latency = *kernel_latency / 1e6;
    if (per_host) h.ranks_per_host = *per_host;
    if (host_speed) h.within_host.bytes_per_second = *host_speed * 1e9;
    if (host_latency) h.within_host.latency = *host_latency / 1e6;
    if (network_speed) h.between_hosts.bytes_per_second = *network_speed * 1e9;
    if (network_latency) h.between_hosts.latency = *network_latency / 1e6;
    return h;
  }
};

// "80GiB", "80 GB", "0.5tib", or a number of bytes.
Index bytes_in(const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  std::string unit;
  for (; *end != '\0'; ++end) {
    if (*end != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(*end)));
  }
  double bytes = unit.empty() || unit == "b" ? number : 0;
  for (int power = 1; const char letter : std::string("kmgt")) {
    const std::string prefix(1, letter);
    if (unit == prefix + "b") bytes = number * std::pow(1000, power);
    if (unit == prefix + "ib") bytes = number * std::pow(1024, power);
    ++power;
  }
  if (bytes >= 1 && bytes < 1e18) return static_cast<Index>(bytes);
  throw Error("typeshard: --memory is a positive size in B, KB, MB, GB, TB, KiB, MiB, GiB or TiB, not '" + text + "'");
}

Settings llama_3_70b() {
  std::puts("The model has Llama-3-70B's shape; --model gives another.");
  Settings model;
  model.vocabulary = 128256;
  model.hidden = 8192;
  model.ffn = 28672;
  model.layers = 80;
  model.heads = 64;
  model.kv_heads = 8;
  model.head_dim = model.value_dim = 128;
  model.max_positions = 8192;
  model.rope.dims = 128;
  return model;
}

// A quantised checkpoint is accepted, since only the model's shape is needed.
Settings shape_of(const std::string& name) {
  constexpr Needs only_config{.weights = false};
  Settings model = read_settings(find_model(name, only_config), only_config);
  if (model.quantized) std::puts("The checkpoint is quantised; these figures are for its weights once dequantised.");
  return model;
}

// The layout from the flags. Without --dp, --ranks determines dp.
TrainingOptions whole_layout(const Arguments& given, bool has_dp) {
  TrainingOptions layout = given.layout;
  const Index others = layout.pp * layout.cp * layout.tp;
  if (given.ranks > 0 && !has_dp) layout.dp = std::max<Index>(given.ranks / others, 1);
  if (others > most_ranks || ranks_of(layout) > most_ranks) {
    throw Error("typeshard: --pp, --dp, --cp and --tp multiply to more than " + std::to_string(most_ranks) + " ranks");
  }
  if (given.ranks > 0 && given.ranks != ranks_of(layout)) {
    throw Error("typeshard: --ranks is " + std::to_string(given.ranks) +
                ", but --pp, --dp, --cp and --tp multiply to " + std::to_string(ranks_of(layout)));
  }
  return layout;
}

void report(const Job& job, const TrainingOptions& layout, std::optional<Index> rank, Index memory) {
  const Estimate found = estimate(job, layout);
  const DryReport chosen = rank ? second_step(job, layout, *rank) : found.peak_report;
  print_job(job, ranks_of(layout));
  std::printf("Layout: %s\nRank %s%s:\n", flags_of(layout).c_str(), std::to_string(rank.value_or(found.rank)).c_str(),
              rank ? "" : ", which needs the most memory");
  print_rank(chosen);
  print_step(job, found);
  if (memory > 0) print_fit(found, memory);
}

}  // namespace

int main(int argc, char** argv) try {
  // Under a launcher, only the first process runs.
  if (!example::is_first_process()) return 0;
  Arguments given;
  CLI::App app("Runs finetune's step with no data, as one rank of a mesh of any size, and tells what it would cost.");
  given.add_to(app);
  if (const auto status = example::parse(app, argc, argv)) return *status;
  if (argc == 1) app.parse("--pp 4 --dp 32 --tp 8 --micro-batches 16 --fsdp --bf16 --sequence 8192 --memory 80GiB");

  const Index memory = app.count("--memory") > 0 ? bytes_in(given.memory) : 0;
  Job job{app.count("--model") > 0 ? shape_of(given.model) : llama_3_70b()};
  job.length = given.length.value_or(std::clamp<Index>(job.settings.max_positions, 2, 4096));
  job.hardware = given.hardware();
  if (given.searches) {
    job.rows = given.rows.value_or(given.ranks);
    const SearchOptions options{given.ranks, memory, given.top, given.layout,
                                [&](const std::string& flag) { return app.count(flag) > 0; }};
    print_job(job, given.ranks);
    std::fflush(stdout);
    const SearchResult outcome = Search(job, options).run();
    print_search_result(job, outcome, memory);
  } else {
    const TrainingOptions layout = whole_layout(given, app.count("--dp") > 0);
    job.rows = given.rows.value_or(layout.dp * layout.pipeline_size().micro_batches);
    report(job, layout, given.rank, memory);
  }
  std::puts("");
  print_rates(job.hardware);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "dry_run: %s\n", error.what());
  return 1;
}
