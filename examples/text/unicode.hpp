// Decodes, validates and classifies UTF-8 characters, with utf8proc.
#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>

#include "typeshard/core/error.hpp"
#include "typeshard/core/index.hpp"

namespace text::detail {

using typeshard::Index;
using typeshard::detail::to_size;

struct Character {
  std::int32_t code = -1;  // negative if the bytes are not a whole character
  std::size_t bytes = 0;
};

inline Character first_character(std::string_view utf8) {
  std::int32_t code = -1;
  const Index bytes = utf8proc_iterate(reinterpret_cast<const std::uint8_t*>(utf8.data()), std::ssize(utf8), &code);
  return bytes > 0 ? Character{code, to_size(bytes)} : Character{};
}

inline void append_character(std::string& utf8, std::int32_t code) {
  std::uint8_t bytes[4];
  utf8.append(reinterpret_cast<const char*>(bytes), to_size(utf8proc_encode_char(code, bytes)));
}

inline bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80U; }

inline Character last_character(std::string_view utf8) {
  std::size_t start = utf8.empty() ? 0 : utf8.size() - 1;
  while (start > 0 && is_continuation(utf8[start])) --start;
  return first_character(utf8.substr(start));
}

// How many bytes of a broken or unfinished character could begin a valid one.
inline std::size_t valid_beginning(std::string_view bytes) {
  for (std::size_t length = std::min<std::size_t>(bytes.size(), 3); length > 0; --length) {
    // Whatever the first byte, one of these two may follow it.
    for (const char filler : {'\x80', '\xbf'}) {
      if (first_character(std::string(bytes.substr(0, length)).append(3, filler)).bytes > length) return length;
    }
  }
  return 0;
}

inline void require_utf8(std::string_view bytes, const std::string& what) {
  for (std::size_t at = 0; at < bytes.size();) {
    const std::size_t length = first_character(bytes.substr(at)).bytes;
    if (length == 0) {
      throw typeshard::Error("typeshard: " + what + " is not UTF-8 at byte " + std::to_string(at) +
                             "; convert it to UTF-8");
    }
    at += length;
  }
}

inline bool is_space(std::int32_t code) {
  const auto category = utf8proc_category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// Unicode's \w: letters, marks, decimal digits, letter numbers, connectors, joiners and enclosed letters.
inline bool is_word(std::int32_t code) {
  const auto category = utf8proc_category(code);
  const auto within = [&](std::int32_t first, std::int32_t last) { return code >= first && code <= last; };
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
         within(0x200c, 0x200d) || within(0x24b6, 0x24e9) || within(0x1f130, 0x1f149) || within(0x1f150, 0x1f169) ||
         within(0x1f170, 0x1f189);
}

}  // namespace text::detail
