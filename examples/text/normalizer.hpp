// Brings text into a Unicode normal form, with utf8proc: the `normalizer` of a tokenizer.json.
#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <string>
#include <string_view>

#include "pattern.hpp"

namespace text::detail {

// NFD if neither is set.
struct NormalForm {
  bool composed = false;
  bool compatible = false;
};

inline std::string map_to_form(std::string_view utf8, NormalForm form) {
  const int options = UTF8PROC_STABLE | (form.composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (form.compatible ? UTF8PROC_COMPAT : 0);
  std::uint8_t* mapped = nullptr;
  const Index bytes = utf8proc_map(reinterpret_cast<const std::uint8_t*>(utf8.data()), std::ssize(utf8), &mapped,
                                   static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<std::uint8_t, void (*)(void*)> owner(mapped, std::free);
  if (bytes < 0) throw std::bad_alloc();
  return {reinterpret_cast<const char*>(mapped), to_size(bytes)};
}

// `utf8` must be valid.
inline std::string normalize(std::string_view utf8, NormalForm form) {
  if (std::ranges::all_of(utf8, [](char byte) { return static_cast<unsigned char>(byte) < 0x80; })) {
    return std::string(utf8);
  }
  // utf8proc sorts a run of combining marks in quadratic time. U+FF9E and U+FF9F decompose into marks.
  static const Pattern too_many_marks(R"((?<![\p{M}\uff9e\uff9f])[\p{M}\uff9e\uff9f]{1025})");
  too_many_marks.for_each_match(utf8, [](std::size_t /*begin*/, std::size_t /*end*/) {
    throw typeshard::Error("typeshard: the text has over 1024 combining marks in a row, the limit for normalizing");
  });

  // The `tokenizers` package has the normal forms of Unicode 9, so it leaves these later characters unchanged.
  // U+11A7 is here because utf8proc 2.8 drops it after a Hangul syllable.
  static const Pattern unchanged(
      R"([\u07fd\u0897-\u08d3\u09fe\u0c3c\u0d3b\u0d3c\u0eba\u11a7\u1715\u1abf-\u1aff\u1df6-\u1dfa\u32ff\ua7f1-\ua7f4)"
      R"(\ua82c\uab69\x{105c0}-\x{107ba}\x{10d24}-\x{10f85}\x{11070}\x{1133b}\x{11380}-\x{113e2}\x{1145e})"
      R"(\x{11839}-\x{11a99}\x{11d42}-\x{16139}\x{16d40}-\x{16ff1}\x{1ccd6}-\x{1ccf9}\x{1e030}-\x{1e6ff}\x{1f16c})"
      R"(\x{1fbf0}-\x{1fbf9}])");
  std::string result;
  std::size_t done = 0;
  unchanged.for_each_match(utf8, [&](std::size_t begin, std::size_t end) {
    result.append(map_to_form(utf8.substr(done, begin - done), form)).append(utf8.substr(begin, end - begin));
    done = end;
  });
  return result + map_to_form(utf8.substr(done), form);
}

}  // namespace text::detail
