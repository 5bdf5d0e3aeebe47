// What the two sides of the benchmark share: the tokens, and the requests of generate.py.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

namespace turns {

inline constexpr int context = 1024;

// A turn reads `prompt` tokens and then takes `steps` steps. Each side picks the likeliest token at each, but goes on
// with that of the script, so that their logits can be compared at the end.
struct Turn {
  int prompt = 0;
  int steps = 0;

  // False at the end of the input.
  bool read() { return std::scanf("%d %d", &prompt, &steps) == 2 && prompt >= 0 && prompt + steps <= context; }
};

template <class Id>
std::vector<Id> script(std::int64_t vocabulary) {
  std::vector<Id> ids;
  ids.reserve(context);
  for (std::int64_t i = 0; i < context; ++i) ids.push_back(static_cast<Id>((7 * i * i + 131 * i + 1) % vocabulary));
  return ids;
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

// The last logits go to a file, as floats.
inline void answer(double first, double second, const std::vector<float>& logits, const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "wb");
  if (file == nullptr) throw std::runtime_error("cannot write " + path);
  std::fwrite(logits.data(), sizeof(float), logits.size(), file);
  std::fclose(file);
  std::printf("%.9g %.9g\n", first, second);
  std::fflush(stdout);
}

}  // namespace turns
