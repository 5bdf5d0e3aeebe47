// The placement rule of a user's operation, written like an einsum.
#pragma once

#include <cstdint>

#include "typeshard/sharding/alignment.hpp"
#include "typeshard/sharding/rules.hpp"

namespace typeshard {

/// How an operation's result depends on its operands, which decides whether they may be `Partial<Sum>`.
enum class Linearity : std::uint8_t {
  none,      ///< No operand may be Partial.
  additive,  ///< Linear in all together, as a sum is: replicated ones are counted once.
  first,     ///< Linear in the first while the others stay fixed.
  each,      ///< Linear in each while the others stay fixed, as a product is: one of them may be Partial.
};

/// What a kernel does along a dimension that its result lacks.
enum class Dropped : std::uint8_t {
  whole,    ///< Anything, so splitting the dimension is refused.
  summed,   ///< It adds up one term for each element and nothing else, so splitting it gives `Partial<Sum>`.
  reduced,  ///< It reduces it with `Context::reduce_rows`, so splitting it gives Replicate.
};

/// What a user's kernel promises. `dims` names each operand's dimensions and each result's, as in `"...k,nk->...n"`:
/// - dimensions with one letter have one extent and are split alike; `...` is the same leading dimensions;
/// - a capital letter is a dimension that the kernel needs whole, so splitting it is refused;
/// - a small letter that a result lacks may be split only if `dropped` is not `whole`; and, if that is `reduced` or the
///   operation is `additive`, only if every operand has it. For `reduced`, integer operands need not.
struct Signature {
  const char* dims = "";
  Linearity linearity = Linearity::none;
  Dropped dropped = Dropped::whole;
};

namespace detail::rules {

// Gives each letter a label, after those that `...` takes.
class SignatureReader {
 public:
  constexpr explicit SignatureReader(const char* text) : text_(text) {}

  // Reads one group, which has `dims` dimensions if it is an operand's; the result's are counted. False if malformed.
  constexpr bool group(int* labels, int& dims, bool is_result) {
    const bool has_dots = skip("...");
    int letters = 0;
    while (is_letter(text_[letters])) ++letters;
    if (has_dots && !is_result && leading_ < 0) leading_ = static_cast<int>(max(dims - letters, 0));
    if (has_dots && leading_ < 0) return false;
    dims = (has_dots ? leading_ : 0) + letters;
    if (dims > max_dims) return true;
    Mask used = 0;
    for (int d = 0; d < dims; ++d) {
      labels[d] = d < dims - letters ? d : label_of(*text_++, is_result);
      if (labels[d] < 0 || has(used, labels[d])) return false;
      used |= bit(labels[d]);
    }
    return true;
  }

  constexpr bool skip(const char* word) {
    while (*text_ == ' ') ++text_;
    int length = 0;
    while (word[length] != '\0' && word[length] == text_[length]) ++length;
    if (word[length] == '\0') text_ += length;
    return word[length] == '\0';
  }

  constexpr bool at_end() { return skip("") && *text_ == '\0'; }
  constexpr Mask capitals() const { return capitals_; }

 private:
  static constexpr bool is_capital(char c) { return c >= 'A' && c <= 'Z'; }
  static constexpr bool is_letter(char c) { return is_capital(c) || (c >= 'a' && c <= 'z'); }

  constexpr int label_of(char letter, bool must_exist) {
    int label = max_dims;
    while (label < max_labels && letters_[label] != '\0' && letters_[label] != letter) ++label;
    if (label == max_labels || (must_exist && letters_[label] == '\0')) return -1;
    letters_[label] = letter;
    capitals_ |= is_capital(letter) ? bit(label) : 0;
    return label;
  }

  const char* text_;
  int leading_ = -1;
  char letters_[max_labels] = {};
  Mask capitals_ = 0;
};

constexpr Mask dropped_labels(const Pattern& pattern) {
  Mask dropped = ~Mask{0};
  for (int d = 0; d < pattern.dims; ++d) dropped &= ~bit(pattern.label[d]);
  return dropped;
}

// The dropped labels that some operand lacks. If the operands are addends, a kernel may add that one to the sum or to
// each of its terms, and no way of splitting the sum is right for both; the same goes for its gradient.
constexpr Mask unevenly_summed(const Pattern& pattern, bool floating_only) {
  Mask shared = ~Mask{0};
  for (int k = 0; k < pattern.count; ++k) {
    const Layout& x = *pattern.operand[k].layout;
    Mask own = floating_only && !is_floating(x.dtype) ? ~Mask{0} : 0;
    for (int d = 0; d < x.dims; ++d) own |= bit(pattern.operand[k].label[d]);
    shared &= own;
  }
  return ~shared & dropped_labels(pattern);
}

constexpr int count_results(const Signature& signature) {
  int count = 1;
  for (const char* c = signature.dims; *c != '\0'; ++c) count = *c == '>' ? 1 : count + (*c == ',' ? 1 : 0);
  return count;
}

// For result number `which`. Null operands are left out, and come last.
constexpr Aligned custom(const Signature& signature, const Layout* const (&operands)[max_operands], int which,
                         DType result) {
  SignatureReader reader(signature.dims);
  Pattern pattern;
  pattern.dtype = result;
  for (int k = 0; k < max_operands && operands[k] != nullptr; ++k) {
    Role role = signature.linearity == Linearity::additive ? Role::addend : Role::opaque;
    if (signature.linearity == Linearity::each || (signature.linearity == Linearity::first && k == 0))
      role = Role::factor;
    int dims = operands[k]->dims;
    if ((k > 0 && !reader.skip(",")) || !reader.group(pattern.add(*operands[k], role, 0).label, dims, false)) {
      return Status{rule::bad_signature};
    }
    if (dims != operands[k]->dims) return refuse_dims(*operands[k], dims);
  }
  for (int r = 0; r <= which && pattern.dims <= max_dims; ++r) {
    if (!reader.skip(r == 0 ? "->" : ",") || !reader.group(pattern.label, pattern.dims, true))
      return Status{rule::bad_signature};
  }
  if (pattern.dims <= max_dims && !reader.at_end() && !reader.skip(",")) return Status{rule::bad_signature};
  pattern.whole = reader.capitals();
  if (signature.dropped == Dropped::whole) pattern.whole |= dropped_labels(pattern);
  if (signature.linearity == Linearity::additive) pattern.whole |= unevenly_summed(pattern, false);
  if (signature.dropped != Dropped::reduced) return pattern;
  pattern.whole |= unevenly_summed(pattern, true);
  Aligned aligned(pattern);
  // Nothing is counted once along these axes, and the result is whole on them.
  Mask reduced = 0;
  for (int a = 0; a < max_axes; ++a)
    reduced |= aligned.agreed.split[a].is_shard() ? aligned.agreed.partial & bit(a) : 0;
  aligned.agreed.partial &= ~reduced;
  aligned.outcome.layout = replicated_on(aligned.outcome.layout, reduced);
  return aligned;
}

}  // namespace detail::rules
}  // namespace typeshard
