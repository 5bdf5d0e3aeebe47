// Continues a prompt with a Hugging Face or GGUF model whose weights are split between any number of ranks.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <typeshard/reproducible.hpp>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "lm/decoder.hpp"
#include "lm/folder.hpp"
#include "lm/prompt.hpp"
#include "support/command_line.hpp"
#include "support/run.hpp"
#include "support/status_line.hpp"
#include "text/tokenizer.hpp"

namespace {

using namespace lm;
using Clock = std::chrono::steady_clock;

struct Arguments {
  std::string model;
  Index ranks = example::default_ranks(1);
  std::vector<Index> shares;
  Index ep = 1;
  LaunchOptions launch;
  std::string device = "cpu";
  std::optional<std::string> prompt;
  std::vector<Index> token_ids;
  std::optional<Index> max_tokens;
  std::string dtype = "auto";
  std::string quantize;
  bool warms_up = false;
  std::string logits;
  bool do_sample = false;
  std::optional<double> temperature;
  std::optional<Index> top_k;
  std::optional<double> top_p;
  std::optional<double> repetition_penalty;
  std::uint64_t seed = 0;
};

// The command line decides whether to sample, and the model's files give the settings that it leaves out.
SamplingOptions sampling_of(const Arguments& given, const DecodingSettings& model) {
  if (!model.refusal.empty()) throw Error(model.refusal);
  const bool is_implied = given.do_sample || given.top_k.value_or(0) > 0 || given.top_p.value_or(1) < 1;
  const double temperature = given.temperature.value_or(is_implied ? model.temperature : 0);
  if (temperature != 0 && !model.sampling_refusal.empty()) throw Error(model.sampling_refusal);
  return {given.repetition_penalty.value_or(model.repetition_penalty), temperature, given.top_k.value_or(model.top_k),
          given.top_p.value_or(model.top_p)};
}

Index default_max_tokens(const DecodingSettings& model, Index prompt) {
  constexpr Index usual = 64;
  if (model.max_new_tokens > 0) return std::min(usual, model.max_new_tokens);
  return model.max_length > prompt ? std::min(usual, model.max_length - prompt) : usual;
}

TYPESHARD_COLD void choose_weight_types(const Arguments& given, const Settings& model, Weights& weights) {
  if (!given.quantize.empty()) {
    if (model.quantized) throw Error("typeshard: --quantize is for a safetensors folder that is not yet quantised");
    weights.quantize_to(given.quantize == "q8_0" ? QuantType::q8_0 : QuantType::q4_0);
  }
  if (given.dtype == "auto") return;
  if (weights.stored == Stored::quantized) {
    throw Error("typeshard: --dtype " + given.dtype + " does not apply to a GGUF file or to quantised weights");
  }
  weights.convert_to(given.dtype == "float32" ? Stored::f32 : (given.dtype == "float16" ? Stored::f16 : Stored::bf16));
}

// Everything that can be read and checked before any rank starts.
struct Job {
  TYPESHARD_COLD explicit Job(const Arguments& given)
      : arguments(given),
        path(find_model(given.model, {.tokenizer = given.prompt.has_value(), .quantized = true})),
        settings(using_experts(read_settings(path, {.quantized = true}), {.ranks = given.ep}, given.ranks)),
        weights(path, settings),
        sampling(sampling_of(given, settings.decoding)) {
    choose_weight_types(given, settings, weights);
    if (given.prompt) tokenizer.emplace(path);
    prompt = given.prompt ? tokenizer->encode(*given.prompt) : given.token_ids;
    require_prompt(prompt, settings);
    require_replaceable_by_logits(given.logits);
    max_tokens = given.max_tokens.value_or(default_max_tokens(settings.decoding, std::ssize(prompt)));
    // The last token is never fed back, so it needs no position.
    new_tokens = std::min(max_tokens, settings.max_positions - std::ssize(prompt) + 1);
  }

  Index capacity() const { return std::ssize(prompt) + std::max<Index>(new_tokens - 1, 0); }
  bool is_end(Index token) const { return std::ranges::count(settings.decoding.end_tokens, token) > 0; }

  Arguments arguments;
  std::filesystem::path path;
  Settings settings;
  Weights weights;
  SamplingOptions sampling;
  std::optional<text::Tokenizer> tokenizer;
  std::vector<Index> prompt;
  Index max_tokens = 0;
  Index new_tokens = 0;
};

// Names the settings and tensors of the model's folder that this run ignores.
TYPESHARD_COLD void print_notes(const Job& job) {
  const auto note = [](const std::string& text) { std::fprintf(stderr, "note: %s\n", text.c_str()); };
  if (job.settings.decoding.sample && job.sampling.temperature == 0 && !job.arguments.temperature) {
    note("decoding is greedy; the model's files have do_sample, which --do-sample follows");
  }
  if (job.tokenizer && !job.tokenizer->note().empty()) note(job.tokenizer->note());
  if (job.weights.unquantized > 0) {
    note(std::to_string(job.weights.unquantized) + " matrices keep their type, since 32 does not divide their rows");
  }
  for (const std::string& name : job.weights.other_heads) {
    note(typeshard::detail::in_quotes(name) + " is not used: it belongs to a head that gives no logits");
  }
}

// Shows each token as it comes: as text, or as its id if the prompt was given so.
class Printer {
 public:
  Printer(const Job& job, bool is_shown) : job_(job), is_shown_(is_shown) {
    if (job.tokenizer) text_.emplace(*job.tokenizer);
  }

  void add(Index token) {
    if (!text_) write(std::exchange(separator_, ",") + std::to_string(token));
    if (text_ && !job_.is_end(token)) write(text_->push(token));
  }

  void finish() { write((text_ ? text_->finish() : "") + '\n'); }

 private:
  void write(const std::string& bytes) const {
    if (!is_shown_) return;
    if (std::fwrite(bytes.data(), 1, bytes.size(), stdout) == bytes.size() && std::fflush(stdout) == 0) return;
    throw Error("typeshard: standard output cannot be written");
  }

  const Job& job_;
  bool is_shown_;
  std::optional<text::Decoder> text_;
  const char* separator_ = "";
};

// A progress line, shown once the work has taken half a second.
class Status {
 public:
  Status(const char* work, const char* unit, bool is_shown) : work_(work), unit_(unit), is_shown_(is_shown) {}
  ~Status() { line_.clear(); }

  void operator()(Index done, Index total) {
    if (!is_shown_ || line_.seconds() < 0.5) return;
    char text[80];
    std::snprintf(text, sizeof text, "%s: %.0f/%.0f %s", work_, double(done), double(total), unit_);
    line_.show(text, false);
  }

 private:
  const char* work_;
  const char* unit_;
  bool is_shown_;
  example::StatusLine line_;
};

double lap(Clock::time_point& start) {
  const Clock::time_point before = std::exchange(start, Clock::now());
  return std::chrono::duration<double>(start - before).count();
}

template <class M>
auto load(const M& mesh, const Job& job) {
  Status status("loading", "tensors", mesh.rank() == 0);
  return load_decoder(mesh, job.settings, job.weights, job.capacity(), std::ref(status));
}

// Returns the logits after the prompt's last token.
template <class M>
auto start(const M& mesh, Decoder<M>& decoder, const Job& job) {
  const std::string& file = job.arguments.logits;
  const Index length = std::ssize(job.prompt);
  Status status("reading the prompt", "tokens", mesh.rank() == 0);
  std::vector<float> all;
  const auto last = read_prompt(mesh, decoder, job.prompt, !file.empty(), [&](Index end, const auto& logits) {
    status(end, length);
    if (file.empty()) return;
    const std::vector<float> part = to_vector(logits);
    if (mesh.rank() == 0) all.insert(all.end(), part.begin(), part.end());
  });
  if (!all.empty()) save_logits(file, all, job.settings);
  return slice<1>(last, last.template extent<1>() - 1, 1);
}

// The most memory that this process has had in RAM; 0 where the system does not say.
Index resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  Index kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

template <class M>
double megabytes_over_ranks(const M& mesh, Index own_bytes) {
  const auto each = tabulate<Shard<0>>(mesh, Vector{mesh.size()}, [=](Index /*rank*/) { return own_bytes; });
  double total = 0;
  for (const Index bytes : to_vector(each)) total += double(bytes) / 1e6;
  return total;
}

template <class M>
void generate(const M& ranks, const Job& job) {
  const M mesh = job.arguments.shares.empty() ? ranks : with_split<tp>(ranks, Shares(job.arguments.shares));
  if (mesh.rank() == 0) print_notes(job);
  Clock::time_point clock = Clock::now();
  const auto decoder = load(mesh, job);
  if (job.arguments.warms_up) {
    sample(start(mesh, *decoder, job));
    decoder->restart();
  }
  const double loading = lap(clock);
  auto logits = start(mesh, *decoder, job);
  if (std::ranges::any_of(to_vector(logits), [](float logit) { return std::isnan(logit); })) {
    throw Error("typeshard: the model's logits are NaN; its weights may be damaged");
  }

  // Every rank draws the same token, so all stop together.
  std::vector<Index> tokens = job.prompt;
  Printer printer(job, mesh.rank() == 0);
  double reading = lap(clock);
  Index steps = 0;
  Index collectives = 0;
  for (Index made = 0; made < job.new_tokens && (made == 0 || !job.is_end(tokens.back())); ++made) {
    const Index before = mesh.traffic().collectives;
    if (made > 0) logits = decoder->extend({&tokens.back(), 1}, Decoder<M>::Wanted::last);
    tokens.push_back(sample(logits, job.sampling, Key{job.arguments.seed}.fold(made), {&tokens, 1})[0]);
    printer.add(tokens.back());
    // A GPU runs asynchronously, so the prompt is known to be finished only now.
    if (made == 0) reading += lap(clock);
    steps = made;
    collectives = mesh.traffic().collectives - before;
  }
  const double decoding = lap(clock);
  printer.finish();

  const double tensors = megabytes_over_ranks(ranks, mesh.memory().peak_bytes);
  const double resident =
      megabytes_over_ranks(ranks, mesh.rank() == 0 || example::processes() > 0 ? resident_bytes() : 0);
  if (mesh.rank() != 0) return;
  const Settings& model = job.settings;
  // Every rank has the latents, which are both its keys and its values.
  const Index cached = model.latent.kv_rank > 0 && !mesh.is_reproducible()
                           ? mesh.size() * (2 * model.latent.kv_rank + model.rope.dims)
                           : model.kv_heads * (model.head_dim + model.value_dim);
  const Index cache = job.capacity() * cached * decoder->cache_bytes();
  if (tokens.size() == job.prompt.size() + 1 && job.is_end(tokens.back())) {
    std::fputs(
        "stopped: the model ended its text at once; an instruction-tuned model expects its chat format, and no chat "
        "template is applied, so write the prompt in that format\n",
        stderr);
  }
  if (job.new_tokens < job.max_tokens && !job.is_end(tokens.back())) {
    std::fprintf(stderr, "stopped: the model's context of %.0f positions is full\n", double(model.max_positions));
  }
  std::fprintf(stderr, "loaded in %.2f s; prompt: %zu tokens, %.1f tokens/s\n", loading, job.prompt.size(),
               double(job.prompt.size()) / reading);
  if (steps > 0) {
    std::fprintf(stderr, "decoding: %.0f steps, %.1f tokens/s, %.0f collectives a step\n", double(steps),
                 double(steps) / decoding, double(collectives));
  }
  std::fprintf(stderr,
               "memory: weights %.1f MB, cache %.1f MB; peak over all ranks: tensors %.1f MB, resident %.1f MB\n",
               double(decoder->weights().bytes) / 1e6, double(cache) / 1e6, tensors, resident);
}

// CLI11 alone would read "" as 0, and "010" as 8.
std::string decimal(const std::string& item, Index least, Index most, const std::string& refusal) {
  std::istringstream stream(item);
  if (Index n = 0; stream >> n && (stream >> std::ws).eof() && n >= least && n <= most) return std::to_string(n);
  throw CLI::ValidationError(typeshard::detail::in_quotes(item) + refusal);
}

std::string decimal_id(const std::string& item) {
  return decimal(item, INT64_MIN, INT64_MAX, " is not a token id; give whole numbers such as 1,2,3");
}

// CLI11 alone would pass over an empty item.
std::vector<Index> shares_in(const std::string& list) {
  std::vector<Index> shares;
  std::istringstream items(list + ',');
  for (std::string item; std::getline(items, item, ',');) {
    shares.push_back(std::stoll(decimal(item, 0, Index{1} << 48, " is not a share; give whole numbers such as 2,1")));
  }
  if (shares.size() > 4096) throw CLI::ValidationError("--shares lists more than 4096 ranks");
  return shares;
}

// Without --ranks or a launcher, the shares say how many ranks there are.
void match_shares(Arguments& given, bool has_ranks) {
  if (given.shares.empty()) return;
  const Index count = std::ssize(given.shares);
  if (!has_ranks && example::processes() == 0) given.ranks = count;
  if (count != given.ranks) {
    throw Error("typeshard: --shares takes one share for each rank; given " + std::to_string(count) + " for " +
                std::to_string(given.ranks) + " ranks");
  }
  if (std::ranges::max(given.shares) == 0) throw Error("typeshard: --shares are all 0; give some rank a share");
}

TYPESHARD_COLD void describe(CLI::App& app, Arguments& arguments) {
  constexpr Index most = Index{1} << 31;
  app.description(
      "Continues a prompt with a gpt2, llama, qwen2, qwen3 or deepseek_v3 model. Progress, speed and memory go to "
      "standard error.");
  app.add_option("--model", arguments.model, "A Hugging Face folder, a name in the Hugging Face cache, or a GGUF file")
      ->required();
  app.add_option("--ranks", arguments.ranks, "How many ranks share the model")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  app.add_option_function<std::string>(
      "--shares", [&](const std::string& list) { arguments.shares = shares_in(list); },
      "Each rank's share of the model, such as 2,1, for ranks of unequal speed or memory");
  app.add_option("--ep", arguments.ep,
                 "Into how many parts those share out the experts; each part's ranks split its features")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  example::add_device_option(app, arguments.device);
  example::add_threads_option(app, arguments.launch);
  app.add_option("--dtype", arguments.dtype,
                 "Of the weights, and on a GPU of the activations; auto keeps the stored types")
      ->check(CLI::IsMember({"auto", "float32", "bfloat16", "float16"}))
      ->capture_default_str();
  app.add_option("--quantize", arguments.quantize, "Quantise a safetensors folder's matrices as they are loaded")
      ->check(CLI::IsMember({"q8_0", "q4_0"}));
  app.add_flag("--bf16-products", arguments.launch.bf16_products,
               "On the CPU, round the inputs of bf16 weights too, where that reads a prompt faster");
  app.add_flag_callback(
      "--reproducible", [&] { arguments.launch.reproducible = true; },
      "The same logits, bit for bit, on any ranks, threads and hosts; on the CPU");
  auto* input = app.add_option_group("Prompt")->require_option(1);
  input->add_option_function<std::string>(
      "--prompt", [&](const std::string& given) { arguments.prompt = given; }, "Text, whose continuation is printed");
  input->add_option("--token-ids", arguments.token_ids, "Ids such as 1,2,3; the new ones are printed in that form")
      ->delimiter(',')
      ->transform(decimal_id);
  app.add_option("--max-tokens", arguments.max_tokens,
                 "The most tokens to add; 64, or the model's own limit if that is less")
      ->check(CLI::Range(Index{0}, most));
  app.add_option("--logits", arguments.logits, "A safetensors file that gets the prompt's logits [tokens, vocabulary]");
  app.add_flag("--do-sample", arguments.do_sample,
               "Draw tokens, with the model's own settings unless others are given; the next three imply it");
  app.add_option("--temperature", arguments.temperature, "0 is greedy")->check(CLI::Range(0.0, 1e6));
  app.add_option("--top-k", arguments.top_k, "Draw from only so many of the likeliest tokens")
      ->check(CLI::Range(Index{0}, most));
  app.add_option("--top-p", arguments.top_p, "Draw from only the likeliest that add up to this probability")
      ->check(CLI::Range(0.0, 1.0));
  app.add_option("--repetition-penalty", arguments.repetition_penalty, "1 for none; by default the model's own")
      ->check(CLI::Range(1e-6, 1e6));
  app.add_flag("--warmup", arguments.warms_up, "Read the prompt once beforehand, so that speeds leave out first use");
  app.add_option("--seed", arguments.seed, "Of the random draws")->capture_default_str();
}

}  // namespace

int main(int argc, char** argv) try {
  Arguments arguments;
  CLI::App app;
  describe(app, arguments);
  if (const auto status = example::parse(app, argc, argv)) return *status;
  match_shares(arguments, app.count("--ranks") > 0);
  const Job job(arguments);
#ifdef __GLIBC__
  // Parsing tokenizer.json has left tens of megabytes free, in a heap that the ranks' threads do not use.
  malloc_trim(0);
#endif
  example::on_device(arguments.device, [&](auto device) {
    using Line = Mesh<decltype(device), tp>;
    example::launch<Line>({arguments.ranks}, [&](const Line& mesh) { generate(mesh, job); }, arguments.launch);
  });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "generate: %s\n", error.what());
  return 1;
}
