// Makes users' text safe to write into JSON, XML or a terminal.
#pragma once

#include <clocale>
#include <cwchar>
#include <cwctype>
#include <string>

namespace typeshard::detail {

// Replaces each byte that is not part of a printable UTF-8 character with '?', except the control characters in `kept`.
inline std::string replace_unprintable(std::string text, const wchar_t* kept = L"") {
  static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);  // NOLINT(misc-misplaced-const)
  locale_t previous = uselocale(utf8);
  for (std::size_t at = 0; at < text.size();) {
    wchar_t c = 0;
    std::mbstate_t state{};
    const std::size_t length = std::mbrtowc(&c, &text[at], text.size() - at, &state);
    if (c != 0 && (std::iswprint(static_cast<std::wint_t>(c)) != 0 || std::wcschr(kept, c) != nullptr)) {
      at += length;
    } else {
      text[at++] = '?';
    }
  }
  uselocale(previous);
  return text;
}

}  // namespace typeshard::detail
