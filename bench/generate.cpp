// Our side of generate.py and accuracy.py: the decoder of examples/generate.cpp, compiled only for a Llama that is in
// bf16 or quantised. `decode` writes a file's matrices in fp32, each to FOLDER/NAME.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <iostream>
#include <span>
#include <string>
#include <typeshard/gguf.hpp>
#include <typeshard/quantized_files.hpp>
#include <typeshard/reproducible.hpp>
#include <vector>

#include "../examples/lm/decoder.hpp"
#include "core_limits.hpp"
#include "generate/turns.hpp"

namespace {

using namespace lm;
using Line = Mesh<Cpu, tp>;
using Wanted = Decoder<Line>::Wanted;
using turns::Turn;
using turns::Verb;
namespace cpu = typeshard::detail::cpu;

constexpr const char* usage =
    "usage: generate serve MODEL EXCHANGE_FILE RANKS THREADS default|bf16_products|reproducible\n"
    "       generate decode FILE.gguf FOLDER RANKS [NAME ROWS COLUMNS]...";

// Reads `count` floats as `Streams` equal parts side by side, and prefetches `ahead` floats further on in each.
template <int Streams>
struct ReadMemory {
  template <int Bytes>
  TYPESHARD_INLINE static float run(const float* data, Index count, Index ahead) {
    constexpr int w = Bytes / 4;
    const Index part = (count - ahead) / Streams / 64 * 64;
    cpu::Vec<float, w> sums[4] = {};
    for (Index i = 0; i < part; i += 64) {
      TYPESHARD_UNROLL
      for (int line = 0; line < 4 * Streams; ++line) {
        const float* at = data + line / 4 * part + i + line % 4 * Index{16};
        if (ahead > 0) __builtin_prefetch(at + ahead);
        sums[line % 4] += cpu::load<w>(at);
      }
    }
    return cpu::horizontal_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  }
};

// Also waits for every rank.
Index from_first_rank(const Line& mesh, Index own) {
  return to_vector(tabulate<Shard<0>>(mesh, Vector{mesh.size()}, [=](Index /*rank*/) { return own; }))[0];
}

Turn next_turn(const Line& mesh) {
  Turn turn = mesh.rank() == 0 ? turns::next_turn(std::cin) : Turn{};
  turn.verb = static_cast<Verb>(from_first_rank(mesh, static_cast<Index>(turn.verb)));
  for (Index* field : {&turn.sequences, &turn.kept, &turn.prompt, &turn.steps, &turn.amount}) {
    *field = from_first_rank(mesh, *field);
  }
  return turn;
}

double seconds_on_all_ranks(const Line& mesh, const auto& work) {
  from_first_rank(mesh, 0);
  turns::Stopwatch watch;
  work();
  from_first_rank(mesh, 0);
  return watch.lap();
}

// The time in which the ranks read their pieces at once, in the fastest of several ways. Each is timed over some
// gigabytes, so that no lucky moment counts as the limit.
double seconds_to_read(const Line& mesh, const auto& memory, Index bytes) {
  const Index passes = std::max<Index>(2, (Index{2} << 30) / bytes);
  const auto piece = memory.local();
  double least = 1e9;
  for (const auto read : {cpu::dispatch<ReadMemory<1>, const float*, Index, Index>,
                          cpu::dispatch<ReadMemory<4>, const float*, Index, Index>,
                          cpu::dispatch<ReadMemory<8>, const float*, Index, Index>}) {
    for (const Index ahead : {0, 256, 1024}) {
      const double seconds = seconds_on_all_ranks(mesh, [&] {
        for (Index pass = 0; pass < passes; ++pass) {
          [[maybe_unused]] const volatile float sum = read(piece.data(), piece.size(), ahead);
        }
      });
      least = std::min(least, seconds / double(passes));
    }
  }
  return least;
}

template <class T>
class Server {
 public:
  Server(const Line& mesh, const Settings& settings, const Weights& weights)
      : mesh_(mesh), vocabulary_(settings.vocabulary), decoder_(mesh, settings, weights, turns::capacity(1), {}) {}

  void serve(const std::string& exchange) {
    for (Turn turn; (turn = next_turn(mesh_)).verb != Verb::stop;) {
      if (turn.sequences != sequences_) {
        sequences_ = turn.sequences;
        decoder_.with_batch(sequences_, turns::capacity(sequences_));
        truncate(0);
      }
      turns::Answer answer;
      if (turn.verb == Verb::time) answer = time(turn);
      if (turn.verb == Verb::score) answer = score(turn, turns::read_tokens(exchange, turn.end()));
      if (turn.verb == Verb::read) answer.seconds = time_reading(turn.amount);
      if (turn.verb == Verb::multiply) answer.seconds = time_multiplying(turn.amount);
      if (mesh_.rank() == 0) answer.give(exchange);
    }
  }

 private:
  turns::Answer time(const Turn& turn) {
    if (length_ < turn.kept) follow_script(turn.kept - length_);
    truncate(turn.kept);
    turns::Stopwatch watch;
    if (turn.prompt > 0) follow_script(turn.prompt);
    for (Index step = 0; step < turn.steps; ++step) follow_script(1);
    return {watch.lap(), to_vector(logits_)};
  }

  turns::Answer score(const Turn& turn, std::span<const Index> ids) {
    turns::Answer answer;
    const auto keep = [&](Index /*end*/, const auto& logits) {
      const std::vector<float> values = to_vector(logits);
      answer.logits.insert(answer.logits.end(), values.begin(), values.end());
    };
    truncate(0);
    read_prompt(mesh_, decoder_, {ids.data(), ids.data() + turn.prompt}, true, keep);
    for (Index i = turn.prompt; i < turn.end(); ++i) keep(i + 1, decoder_.extend({ids.data() + i, 1}, Wanted::last));
    truncate(0);
    return answer;
  }

  double time_reading(Index bytes) {
    const Index floats = bytes / 4;
    if (!memory_.has_value() || memory_.shape().to_array()[0] != floats) {
      memory_ = tabulate<Shard<0>>(mesh_, Vector{floats}, [](Index i) { return float(i); });
    }
    return seconds_to_read(mesh_, memory_, bytes);
  }

  double time_multiplying(Index flops) const {
    return seconds_on_all_ranks(mesh_, [&] { bench::multiply_in_registers(double(flops) / double(mesh_.size())); });
  }

  void follow_script(Index count) {
    const std::vector<Index> ids = turns::script(vocabulary_, sequences_, length_, count);
    logits_ = sequences_ == 1 ? read_prompt(mesh_, decoder_, ids, false, [](Index /*end*/, const auto& /*logits*/) {})
                              : decoder_.extend(ids, Wanted::last);
    sample(logits_);
    length_ += count;
  }

  void truncate(Index length) {
    decoder_.restart(length);
    length_ = length;
  }

  Line mesh_;
  Index vocabulary_;
  Index sequences_ = 1;
  Index length_ = 0;
  DecoderOf<Llama<T, float, Line, float>, Line> decoder_;
  Decoder<Line>::Logits logits_;
  Tensor<float, Vector, Line, Shard<0>> memory_;
};

void serve(const std::string& model, const std::string& exchange, Index ranks, int threads, const std::string& mode) {
  const Settings settings = read_settings(model);
  const Weights weights(model, settings);
  if (settings.family != Family::llama || (weights.stored != Stored::bf16 && weights.stored != Stored::quantized)) {
    throw Error("the model is no Llama in bf16 or a quantised format");
  }
  const auto on_rank = [&](const Line& mesh) {
    if (weights.stored == Stored::bf16) {
      Server<bf16>(mesh, settings, weights).serve(exchange);
    } else {
      Server<Quantized>(mesh, settings, weights).serve(exchange);
    }
  };
  launch<Line>({ranks}, on_rank,
               {.threads = threads, .bf16_products = mode == "bf16_products", .reproducible = mode == "reproducible"});
}

// The ranks split each row.
void decode(const std::string& path, const std::string& folder, Index ranks, std::span<const std::string> matrices) {
  const Gguf file(path);
  launch<Line>({ranks}, [&](const Line& mesh) {
    for (std::size_t i = 0; i < matrices.size(); i += 3) {
      const Shape<dyn, dyn> shape{std::stol(matrices[i + 1]), std::stol(matrices[i + 2])};
      const std::vector<float> values =
          to_vector(dequantize<float>(load_quantized<Shard<1>>(mesh, shape, file, matrices[i])));
      if (mesh.rank() == 0) turns::write_floats(values, folder + "/" + matrices[i]);
    }
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 6 && words[0] == "serve") {
    serve(words[1], words[2], std::stol(words[3]), std::stoi(words[4]), words[5]);
  } else if (words.size() > 4 && words.size() % 3 == 1 && words[0] == "decode") {
    decode(words[1], words[2], std::stol(words[3]), std::span(words).subspan(4));
  } else {
    throw Error(usage);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "generate: %s\n", error.what());
  return 1;
}
