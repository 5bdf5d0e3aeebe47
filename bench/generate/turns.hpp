// What the two sides of the benchmark share: the tokens, and the requests of generate_sides.py.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace turns {

inline constexpr int long_context = 4096;

// The most tokens that each sequence can have.
constexpr int capacity(std::int64_t sequences) { return sequences == 1 ? long_context + 256 : 256; }

// `time` starts from the first `kept` tokens of each sequence's script, which a side reads untimed unless it has them.
// It then times reading `prompt` more, and taking `steps` steps. Each side picks the likeliest token at each, but goes
// on with that of the script, so that their last logits can be compared.
//
// `score` reads one sequence from the exchange file, `prompt` tokens at once and `steps` singly, and gives all logits.
//
// `read` and `multiply` time the machine, on `amount` bytes or floating-point operations.
enum class Verb : std::int64_t { stop, time, score, read, multiply };

struct Turn {
  Verb verb = Verb::stop;
  std::int64_t sequences = 1, kept = 0, prompt = 0, steps = 0, amount = 0;

  std::int64_t end() const { return kept + prompt + steps; }
};

// `stop` at the end of the input.
inline Turn next_turn(std::istream& input) {
  Turn turn;
  std::int64_t verb = 0;
  if (!(input >> verb >> turn.sequences >> turn.kept >> turn.prompt >> turn.steps >> turn.amount)) return {};
  if (turn.end() > capacity(turn.sequences)) throw std::runtime_error("the turn is longer than the context");
  turn.verb = static_cast<Verb>(verb);
  return turn;
}

// `count` tokens of each sequence from position `first`, one sequence after another.
inline std::vector<std::int64_t> script(std::int64_t vocabulary, std::int64_t sequences, std::int64_t first,
                                        std::int64_t count) {
  std::vector<std::int64_t> ids;
  for (std::int64_t sequence = 0; sequence < sequences; ++sequence) {
    for (auto i = first; i < first + count; ++i) ids.push_back((7 * i * i + 131 * i + 977 * sequence + 1) % vocabulary);
  }
  return ids;
}

inline std::vector<std::int64_t> read_tokens(const std::string& path, std::int64_t count) {
  std::vector<std::int64_t> ids(static_cast<std::size_t>(count));
  std::ifstream file(path);
  for (std::int64_t& id : ids) file >> id;
  if (!file) throw std::runtime_error("cannot read the tokens in " + path);
  return ids;
}

inline void write_floats(std::span<const float> values, const std::string& path) {
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(values.data()), static_cast<std::streamsize>(values.size_bytes()));
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}

class Stopwatch {
 public:
  double lap() {
    const auto before = last_;
    last_ = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(last_ - before).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

struct Answer {
  double seconds = 0;
  std::vector<float> logits{};

  // The logits go to the exchange file.
  void give(const std::string& exchange) const {
    write_floats(logits, exchange);
    std::printf("%.9g\n", seconds);
    std::fflush(stdout);
  }
};

}  // namespace turns
