// Matches regular expressions with Oniguruma, the engine of the `tokenizers` package.
#pragma once

#include <oniguruma.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <memory>
#include <new>
#include <string>
#include <string_view>

#include "unicode.hpp"

namespace text::detail {

class Pattern {
 public:
  // With ONIG_SYNTAX_ASIS, `pattern` is a literal string. Throws a `typeshard::Error` with Oniguruma's message.
  explicit Pattern(std::string_view pattern, OnigSyntaxType* syntax = ONIG_SYNTAX_ONIGURUMA) {
    OnigEncoding utf8 = ONIG_ENCODING_UTF8;
    [[maybe_unused]] static const int initialized = onig_initialize(&utf8, 1);
    const auto* begin = reinterpret_cast<const OnigUChar*>(pattern.data());
    OnigRegex regex = nullptr;
    OnigErrorInfo info{};
    const int status = onig_new(&regex, begin, begin + pattern.size(), ONIG_OPTION_NONE, utf8, syntax, &info);
    if (status != ONIG_NORMAL) throw typeshard::Error(message(status, info));
    regex_.reset(regex, onig_free);
  }

  // Calls `visit(begin, end)` for each match in valid UTF-8, except an empty one where the last has just ended.
  template <class F>
  void for_each_match(std::string_view utf8, F&& visit) const {
    if (utf8.size() > INT_MAX) refuse_text("it has 2 GiB or more");
    const auto free_region = [](OnigRegion* region) { onig_region_free(region, 1); };
    const std::unique_ptr<OnigRegion, decltype(free_region)> found(onig_region_new());
    const std::unique_ptr<OnigMatchParam, void (*)(OnigMatchParam*)> limits(onig_new_match_param(),
                                                                            onig_free_match_param);
    if (!found || !limits) throw std::bad_alloc();
    // Enough for a pattern that passes over the text a few times, but not for one that backtracks without end.
    onig_set_retry_limit_in_search_of_match_param(limits.get(), 100'000 + 64 * utf8.size());
    onig_set_match_stack_limit_size_of_match_param(limits.get(), max_stack_entries);

    const auto* begin = reinterpret_cast<const OnigUChar*>(utf8.data());
    const auto* end = begin + utf8.size();
    int last_end = -1;
    for (std::size_t from = 0; from <= utf8.size();) {
      const int status = onig_search_with_param(regex_.get(), begin, end, begin + from, end, found.get(),
                                                ONIG_OPTION_NONE, limits.get());
      if (status == ONIG_MISMATCH) return;
      if (status < 0) refuse_text(message(status, {}));
      if (found->end[0] <= last_end) {
        from += std::max<std::size_t>(first_character(utf8.substr(from)).bytes, 1);
      } else {
        last_end = found->end[0];
        from = to_size(last_end);
        visit(to_size(found->beg[0]), from);
      }
    }
  }

 private:
  // About 256 MB. A match takes an entry for each character that it may have to give back.
  static constexpr unsigned max_stack_entries = 1U << 23U;

  static std::string message(int status, OnigErrorInfo info) {
    OnigUChar text[ONIG_MAX_ERROR_MESSAGE_LEN] = {};
    onig_error_code_to_str(text, status, &info);
    return reinterpret_cast<const char*>(text);
  }

  [[noreturn]] static void refuse_text(const std::string& cause) {
    throw typeshard::Error("typeshard: the tokenizer's pattern cannot split this text: " + cause);
  }

  std::shared_ptr<OnigRegexType> regex_;
};

}  // namespace text::detail
