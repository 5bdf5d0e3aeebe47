// The exception type, and the caller's location that its messages cite.
#pragma once

#include <cstdio>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "typeshard/core/index.hpp"

// Keeps code that runs once, or only on failure, small and out of line, which is most of our build time.
#define TYPESHARD_COLD [[gnu::cold, gnu::noinline]]

// For what nearly every program compiles, and whose own speed hardly matters: g++ skips the passes that take it
// longest. It also inlines every callee that it may, or each would be compiled apart with all the passes. So this is
// only for functions with few and small callees: none that uses std::map, JSON or a string's operator+.
#if defined(__OPTIMIZE__) && __GNUC__ >= 12 && !defined(__clang__) && !defined(__CUDACC__)
#define TYPESHARD_LEAN                                                                                         \
  [[gnu::noinline, gnu::flatten,                                                                               \
    gnu::optimize("O1,no-tree-loop-optimize,no-tree-dominator-opts,no-thread-jumps,no-tree-pta,no-tree-fre,"   \
                  "no-tree-sink,no-tree-reassoc,no-tree-slsr,no-tree-bit-ccp,no-dse,no-tree-dse,no-tree-ch,"   \
                  "no-cprop-registers,no-forward-propagate,no-if-conversion,no-if-conversion2,no-shrink-wrap," \
                  "no-move-loop-invariants,no-tree-copy-prop,no-ipa-modref")]]
#else
#define TYPESHARD_LEAN [[gnu::noinline]]
#endif
#define TYPESHARD_LEAN_COLD [[gnu::cold]] TYPESHARD_LEAN

namespace typeshard {

/// What the library throws. The message starts with `typeshard:` and names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

// As a defaulted parameter, this is the line of the call.
struct Where {
  const char* file;
  int line;

  static constexpr Where here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }
};

// A call of a public function.
struct Site {
  const char* operation;
  Where where;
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

TYPESHARD_LEAN_COLD inline void append(std::string& out, std::initializer_list<Word> words) {
  for (const Word& word : words) word.append_to(out);
}

TYPESHARD_LEAN_COLD inline std::string join(std::initializer_list<Word> words) {
  std::string out;
  append(out, words);
  return out;
}

[[noreturn]] TYPESHARD_LEAN_COLD inline void fail(std::initializer_list<Word> words) {
  throw Error(join({"typeshard: ", join(words)}));
}

[[noreturn]] TYPESHARD_LEAN_COLD inline void fail(const Site& site, std::initializer_list<Word> words) {
  fail({join(words), "\n  in ", site.operation, ", at ", site.where.file, ":", site.where.line});
}

}  // namespace detail
}  // namespace typeshard
