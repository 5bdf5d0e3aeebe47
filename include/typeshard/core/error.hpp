// The exception type, and the caller's location that its messages cite.
#pragma once

#include <cstdio>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "typeshard/core/index.hpp"

// Keeps code that runs once, or only on failure, small and out of line, which is most of our build time.
#define TYPESHARD_COLD [[gnu::cold, gnu::noinline]]

namespace typeshard {

/// What the library throws. The message starts with `typeshard:` and names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

// As a defaulted parameter, this is the line of the call.
struct SourceLocation {
  // Keeps a string from converting.
  struct Caller {};
  constexpr SourceLocation(Caller /*tag*/ = {}, const char* path = __builtin_FILE(), int number = __builtin_LINE())
      : file(path), line(number) {}
  constexpr SourceLocation(const char* path, int number) : file(path), line(number) {}

  const char* file;
  int line;
};

// A call of a public function.
struct CallSite {
  const char* operation;
  SourceLocation where;
};

// One part of a message. Messages are lists of these, so that building one is not a template.
class Word {
 public:
  Word(const char* text) : text_(text) {}
  Word(const std::string& text) : text_(text.c_str()) {}
  Word(Index number) : number_(number) {}
  Word(int number) : number_(number) {}

  void append_to(std::string& out) const {
    char digits[24];
    if (text_ == nullptr) std::snprintf(digits, sizeof digits, "%lld", static_cast<long long>(number_));
    out += text_ != nullptr ? text_ : digits;
  }

 private:
  const char* text_ = nullptr;
  Index number_ = 0;
};

TYPESHARD_COLD inline void append(std::string& out, std::initializer_list<Word> words) {
  for (const Word& word : words) word.append_to(out);
}

TYPESHARD_COLD inline std::string join(std::initializer_list<Word> words) {
  std::string out;
  append(out, words);
  return out;
}

[[noreturn]] TYPESHARD_COLD inline void fail(std::initializer_list<Word> words) {
  throw Error(join({"typeshard: ", join(words)}));
}

[[noreturn]] TYPESHARD_COLD inline void fail(const CallSite& site, std::initializer_list<Word> words) {
  fail({join(words), "\n  in ", site.operation, ", at ", site.where.file, ":", site.where.line});
}

}  // namespace detail
}  // namespace typeshard
