// Reads an einsum's equation, and divides it into products of two operands, from left to right.
#pragma once

#include <cstddef>

#include "typeshard/sharding/alignment.hpp"

namespace typeshard::detail {

// The capacity is fixed because nvcc cannot deduce a string type that is templated on its length.
struct Equation {
  static constexpr std::size_t capacity = 64;
  char text[capacity] = {};

  template <std::size_t N>
  constexpr Equation(const char (&given)[N]) {
    static_assert(N <= capacity, "typeshard: an einsum's equation has at most 63 characters; divide it in two");
    for (std::size_t i = 0; i < N && i + 1 < capacity; ++i) text[i] = given[i];
  }
};

// The labels of one tensor's dimensions. Those that `...` stands for end at `max_dims` - 1, and letters follow.
struct Subscripts {
  int dims = 0;
  int label[max_labels] = {};

  constexpr Mask all() const {
    Mask labels = 0;
    for (int d = 0; d < dims; ++d) labels |= bit(label[d]);
    return labels;
  }
  constexpr Mask repeated() const {
    Mask seen = 0, again = 0;
    for (int d = 0; d < dims; seen |= bit(label[d++])) again |= seen & bit(label[d]);
    return again;
  }
};

class ParsedEquation {
 public:
  // `dims` has each operand's number of dimensions.
  constexpr ParsedEquation(const char* text, const int* dims, int count) : text_(text), count_(count) {
    for (int k = 0; k < count && is_valid_; ++k) {
      read(operand_[k], dims[k]);
      is_valid_ = is_valid_ && operand_[k].dims == dims[k] && (k + 1 == count || skip(","));
    }
    if (skip("->")) {
      const int letters = letters_;
      read(result_, -1);
      is_valid_ = is_valid_ && letters_ == letters && result_.repeated() == 0;
    } else {
      imply_result();
    }
    is_valid_ = is_valid_ && skip("") && *text_ == '\0';
  }

  constexpr bool is_valid() const { return is_valid_; }
  constexpr const Subscripts& operand(int k) const { return operand_[k]; }

  // Of the product of operands 0 to k: what the later operands or the result need.
  constexpr Subscripts product(int k) const {
    if (k + 1 >= count_) return result_;
    if (k == 0) return operand_[0];
    Mask before = 0, after = result_.all();
    for (int other = 0; other < count_; ++other) (other <= k ? before : after) |= operand_[other].all();
    Subscripts kept;
    for (int label = 0; label < max_labels; ++label) {
      if (has(before & after, label)) kept.label[kept.dims++] = label;
    }
    return kept;
  }

 private:
  static constexpr bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

  constexpr bool skip(const char* word) {
    while (*text_ == ' ') ++text_;
    int length = 0;
    while (word[length] != '\0' && text_[length] == word[length]) ++length;
    if (word[length] == '\0') text_ += length;
    return word[length] == '\0';
  }

  constexpr int label_of(char letter) {
    int i = 0;
    while (i < letters_ && letter_[i] != letter) ++i;
    if (i == max_labels - max_dims) return is_valid_ = false;
    letter_[i] = letter;
    letters_ = i < letters_ ? letters_ : i + 1;
    ++uses_[i];
    return max_dims + i;
  }

  // `dims` is -1 for the result.
  constexpr void read(Subscripts& out, int dims) {
    int dots_at = -1;
    while (out.dims < max_labels - max_dims) {
      if (dots_at < 0 && skip("...")) {
        dots_at = out.dims;
      } else if (skip("") && is_letter(*text_)) {
        out.label[out.dims++] = label_of(*text_++);
      } else {
        break;
      }
    }
    if (dots_at < 0) return;
    const int width = dims < 0 ? dots_ : static_cast<int>(max(dims - out.dims, 0));
    dots_ = width > dots_ ? width : dots_;
    for (int d = out.dims - 1; d >= dots_at; --d) out.label[d + width] = out.label[d];
    for (int d = 0; d < width; ++d) out.label[dots_at + d] = max_dims - width + d;
    out.dims += width;
  }

  // The dimensions of `...`, and then the letters that occur once, in alphabetical order.
  constexpr void imply_result() {
    for (int d = 0; d < dots_; ++d) result_.label[result_.dims++] = max_dims - dots_ + d;
    for (char letter = 'A'; letter <= 'z'; ++letter) {
      for (int i = 0; i < letters_; ++i) {
        if (letter_[i] == letter && uses_[i] == 1) result_.label[result_.dims++] = max_dims + i;
      }
    }
  }

  const char* text_;
  int count_;
  bool is_valid_ = true;
  Subscripts operand_[max_operands], result_;
  int dots_ = 0, letters_ = 0;
  char letter_[max_labels] = {};
  int uses_[max_labels] = {};
};

}  // namespace typeshard::detail
