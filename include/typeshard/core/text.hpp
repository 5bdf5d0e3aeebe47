// Tells the characters that JSON, XML and a terminal can show from the bytes that they cannot.
#pragma once

namespace typeshard::detail {

// The length in bytes of the printable UTF-8 character at the start of a C string, or 0 if there is none.
constexpr int printable_length(const char* text) {
  const unsigned first = static_cast<unsigned char>(*text);
  if (first < 0x80) return first >= 0x20 && first != 0x7f ? 1 : 0;
  if (first < 0xc2 || first > 0xf4) return 0;
  const int length = first < 0xe0 ? 2 : first < 0xf0 ? 3 : 4;
  unsigned code = first & (0x7fU >> length);
  for (int i = 1; i < length; ++i) {
    const unsigned next = static_cast<unsigned char>(text[i]);
    if (next >> 6 != 2) return 0;
    code = code << 6 | (next & 0x3f);
  }
  const unsigned least = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  const bool is_reserved = code >> 11 == 0x1b || (code | 1) == 0xffff;
  return code >= least && code <= 0x10ffff && !is_reserved ? length : 0;
}

}  // namespace typeshard::detail
