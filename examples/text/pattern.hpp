// Matches a tokenizer's regular expressions, which are written for Oniguruma, with PCRE2.
#pragma once

// Zero declares the functions of every width, each with its suffix.
#define PCRE2_CODE_UNIT_WIDTH 0  // NOLINT(readability-identifier-naming)
#include <pcre2.h>

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <string>
#include <string_view>

#include "typeshard/io/config.hpp"
#include "unicode.hpp"

namespace text::detail {

using typeshard::JsonConfig;

inline bool is_alphanumeric(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0; }

inline std::string literal_pattern(std::string_view literal) {
  std::string pattern;
  for (const char c : literal) {
    if (c > ' ' && c <= '~' && !is_alphanumeric(c)) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

// Respells a pattern for PCRE2, and refuses the rest of what the two engines read differently.
class Respelling {
 public:
  Respelling(std::string_view pattern, const JsonConfig& origin) : rest_(pattern), origin_(origin) {}

  std::string result() && {
    if (rest_.size() > max_bytes) origin_.refuse("the limit for a pattern is " + std::to_string(max_bytes) + " bytes");
    while (!rest_.empty()) {
      if (rest_[0] == '\\' && rest_.size() > 1) {
        escape();
      } else if (in_class_) {
        if (rest_[0] == '[' || rest_.starts_with("&&")) refuse(2);
        in_class_ = rest_[0] != ']';
        copy(1);
      } else {
        outside_class();
      }
    }
    return std::move(out_);
  }

 private:
  static constexpr std::size_t max_bytes = 65536;

  void escape() {
    // PCRE2's own \s also takes U+180E.
    const std::string spaces = R"(\t-\r\x{85}\p{Z})";
    const char letter = rest_[1];
    if (letter == 's') return replace(2, in_class_ ? spaces : '[' + spaces + ']');
    if (letter == 'S') return replace(2, in_class_ ? R"(\P{White_Space})" : "[^" + spaces + ']');
    if (letter == 'v') return replace(2, R"(\x0b)");
    if (letter == 'u') return replace(6, R"(\x{)" + std::string(rest_.substr(2, 4)) + '}');
    if (letter == 'd' || letter == 'D') return category(2, "Nd", letter == 'D');
    if (letter == 'p' || letter == 'P') {
      // General categories only: for the name of a script, PCRE2 takes more characters.
      const std::size_t close = rest_.find('}');
      if ((close != 4 && close != 5) || rest_[2] != '{' || rest_[3] == '^') refuse(close + 1);
      return category(close + 1, rest_.substr(3, close - 3), letter == 'P');
    }
    if (is_alphanumeric(letter) && std::string_view("fnrtxAzZ").find(letter) == std::string_view::npos) refuse(2);
    copy(2);
  }

  void category(std::size_t bytes, std::string_view name, bool negated) {
    if (negated && in_class_) refuse(bytes);
    std::string members;
    for (const CodeRange& range : after_unicode_14) {
      if (!std::string_view(range.category).starts_with(name)) continue;
      append_character(members, range.first);
      append_character(members += '-', range.last);
    }
    members.insert(0, R"(\p{)" + std::string(name) + '}');
    replace(bytes, in_class_ ? members : (negated ? "[^" : "[") + members + ']');
  }

  void outside_class() {
    if (rest_[0] == '[') {
      in_class_ = true;
      copy(rest_.starts_with("[^") ? 2 : 1);
      if (rest_.starts_with(']')) copy(1);
      return;
    }
    if (rest_.starts_with("(?") || rest_.starts_with("(*")) {
      for (const std::string_view group : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
        if (rest_.starts_with(group)) return copy(group.size());
      }
      if (!out_.empty() || !rest_.starts_with("(?i)")) refuse(4);
    }
    if (rest_[0] == '{') {
      const std::size_t close = rest_.find_first_not_of("0123456789,", 1);
      const std::string_view after = close == std::string_view::npos ? "" : rest_.substr(close);
      const bool exact = rest_.substr(0, close).find(',') == std::string_view::npos;
      if (rest_.starts_with("{,") || after.starts_with("}+") || (exact && after.starts_with("}?"))) refuse(close + 2);
    }
    copy(1);
  }

  void copy(std::size_t bytes) { replace(bytes, rest_.substr(0, bytes)); }

  void replace(std::size_t bytes, std::string_view with) {
    out_ += with;
    rest_.remove_prefix(std::min(bytes, rest_.size()));
  }

  [[noreturn]] void refuse(std::size_t bytes) const {
    origin_.refuse("its " + typeshard::detail::in_quotes(rest_.substr(0, bytes)) + " is not supported");
  }

  std::string_view rest_;
  const JsonConfig& origin_;
  std::string out_;
  bool in_class_ = false;
};

inline std::string pcre2_message(int code) {
  PCRE2_UCHAR8 message[256] = {};
  pcre2_get_error_message_8(code, message, sizeof message);
  return reinterpret_cast<const char*>(message);
}

// What one thread needs to match patterns.
class Matcher {
 public:
  explicit Matcher(std::size_t text_bytes) {
    if (!data_ || !context_) throw std::bad_alloc();
    // Enough for a pattern that passes over the text a few times, but not for one that backtracks without end.
    const std::size_t steps = std::min<std::size_t>(100'000 + 64 * text_bytes, UINT32_MAX);
    pcre2_set_match_limit_8(context_.get(), static_cast<std::uint32_t>(steps));
    pcre2_set_heap_limit_8(context_.get(), 256 * 1024);
  }

 private:
  friend class Pattern;

  std::shared_ptr<pcre2_match_data_8> data_{pcre2_match_data_create_8(1, nullptr), pcre2_match_data_free_8};
  std::shared_ptr<pcre2_match_context_8> context_{pcre2_match_context_create_8(nullptr), pcre2_match_context_free_8};
};

class Pattern {
 public:
  // `origin` is named in errors.
  Pattern(std::string_view pattern, const JsonConfig& origin) {
    const std::string spelled = Respelling(pattern, origin).result();
    int error = 0;
    std::size_t position = 0;
    code_.reset(pcre2_compile_8(reinterpret_cast<PCRE2_SPTR8>(spelled.c_str()), spelled.size(),
                                PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &position, nullptr),
                pcre2_code_free_8);
    if (!code_) origin.refuse("it is not a valid pattern: " + pcre2_message(error));
    // Where this fails, the interpreter does the work.
    pcre2_jit_compile_8(code_.get(), PCRE2_JIT_COMPLETE);
  }

  // Calls `visit(begin, end)` for each match in valid UTF-8, except an empty one where the last has just ended.
  template <class F>
  void for_each_match(std::string_view utf8, const Matcher& matcher, F&& visit) const {
    const std::size_t* found = pcre2_get_ovector_pointer_8(matcher.data_.get());
    for (std::size_t from = 0, last_end = std::string_view::npos; from <= utf8.size() && find(utf8, from, matcher);) {
      if (found[0] == found[1] && found[1] == last_end) {
        from += std::max<std::size_t>(first_character(utf8.substr(from)).bytes, 1);
      } else {
        from = last_end = found[1];
        visit(found[0], found[1]);
      }
    }
  }

 private:
  bool find(std::string_view utf8, std::size_t from, const Matcher& matcher) const {
    const auto match = [&](std::uint32_t options) {
      return pcre2_match_8(code_.get(), reinterpret_cast<PCRE2_SPTR8>(utf8.data()), utf8.size(), from,
                           PCRE2_NO_UTF_CHECK | options, matcher.data_.get(), matcher.context_.get());
    };
    int status = match(0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = match(PCRE2_NO_JIT);
    if (status >= 0 || status == PCRE2_ERROR_NOMATCH) return status >= 0;
    throw typeshard::Error("typeshard: the tokenizer's pattern cannot split this text: " + pcre2_message(status));
  }

  std::shared_ptr<pcre2_code_8> code_;
};

}  // namespace text::detail
