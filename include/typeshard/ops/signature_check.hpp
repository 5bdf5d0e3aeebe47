// Tests a user's kernel against its signature, on a sample of its elements: cut in two, and given sums of terms.
#pragma once

#include <cstddef>
#include <exception>
#include <utility>
#include <vector>

#include "typeshard/ops/op.hpp"
#include "typeshard/sharding/signature.hpp"

namespace typeshard::detail {

// A forward or a backward kernel, and its arguments as it was really called. Forward, those are the results and the
// operands; backward, the operands' gradients come before them.
struct KernelCall {
  static constexpr std::size_t max_arguments = 2 * max_operands + max_results;

  void (*run)(const void* operation, const Array* arguments, OpState& state);
  const void* operation;
  // False if it takes only the static extents of the real pieces.
  bool takes_any_extent;
  // To a table of the rank's own, perhaps, which a longer piece than the real one would overrun.
  bool can_hold_pointer;
  bool is_backward;
  std::size_t results, operands;
  const TensorImpl* arguments[max_arguments];
  std::size_t outputs = is_backward ? operands : results;
  std::size_t count = results + (is_backward ? 2 : 1) * operands;
};

// A box of a tensor in host memory.
class HostPiece {
 public:
  using Number = long double;

  HostPiece(DType type, const Box& where) : box(where), type_(type), bytes_(to_size(where.count * size_of(type))) {}

  Box box;

  DType type() const { return type_; }
  std::byte* data() { return bytes_.data(); }
  const std::byte* data() const { return bytes_.data(); }

  // `get` and `set` count real numbers, of which a complex element has two, and a struct none.
  Index parts() const { return is_number(type_) ? size_of(type_) / size_of(part_type(type_)) : 0; }
  Index numbers() const { return parts() * box.count; }
  bool is_inexact() const { return is_floating(part_type(type_)); }

  Number get(Index i) const {
    return visit_dtype(part_type(type_), [&]<class T>(T element) {
      __builtin_memcpy(&element, data() + to_size(i) * sizeof element, sizeof element);
      return static_cast<Number>(static_cast<Wide<T>>(element));
    });
  }

  void set(Index i, Number value) {
    visit_dtype(part_type(type_), [&]<class T>(T element) {
      element = static_cast<T>(static_cast<std::conditional_t<SmallInteger<T>, Index, Number>>(value));
      __builtin_memcpy(data() + to_size(i) * sizeof element, &element, sizeof element);
    });
  }

 private:
  DType type_;
  std::vector<std::byte> bytes_;
};

class SignatureCheck {
 public:
  // Once for each kernel, and each way in which its arguments are split or Partial. Throws if it breaks the signature.
  [[gnu::noinline]] static void once(const KernelCall& call, const Signature& signature, const CallSite& site) {
    Digest key = mix(0, reinterpret_cast<std::uintptr_t>(call.run));
    bool is_whole = true;
    for (std::size_t k = 0; k < call.count; ++k) {
      const Layout& layout = call.arguments[k]->layout;
      const Mask ways = split_dims(layout) | (is_term(call, k) ? bit(max_dims) : 0);
      key = mix(mix_index(key, layout.dims), ways);
      is_whole = is_whole && ways == 0;
    }
    Rank& rank = call.arguments[0]->rank();
    if (is_whole || !rank.queue().can_download()) return;
    if (!rank.checked_kernels()) rank.checked_kernels() = Ref<Erased>(new Checked);
    std::vector<Trial>& trials = static_cast<Checked&>(*rank.checked_kernels()).trials;
    std::size_t at = 0;
    while (at < trials.size() && trials[at].key != key) ++at;
    if (at == trials.size()) trials.push_back({key});
    if (trials[at].tries_left == 0) return;
    SignatureCheck check(call, signature, site);
    if (!check.has_integers()) return;
    const bool is_settled = check.passes();
    trials[at].tries_left = is_settled ? 0 : trials[at].tries_left - 1;
  }

 private:
  using Number = HostPiece::Number;
  // The outputs, then the inputs.
  using Pieces = std::vector<HostPiece>;

  struct Trial {
    Digest key = 0;
    int tries_left = 4;
  };

  struct Checked : Erased {
    std::vector<Trial> trials;
  };

  // What the kernel throws is about the made-up values, and says nothing of its signature.
  struct Refused {};

  static constexpr Index narrow_width = 5;
  static constexpr Index most_elements = Index{1} << 18U;

  static Mask split_dims(const Layout& x) {
    Mask dims = 0;
    for (int a = 0; a < x.axes; ++a) {
      const Placement& p = x.placement[a];
      if (p.is_shard() && x.size[a] > 1 && x.extent[p.dim] > 1) dims |= bit(p.dim);
    }
    return dims;
  }
  static bool is_term(const KernelCall& call, std::size_t k) {
    const Layout& x = call.arguments[k]->layout;
    return !call.is_backward && k >= call.outputs && group_size(x, partial_axes(x)) > 1;
  }

  TYPESHARD_COLD SignatureCheck(const KernelCall& call, const Signature& signature, const CallSite& site)
      : call_(call), signature_(signature), site_(site), resizes_(call.takes_any_extent) {
    const std::size_t first_operand = call.count - call.operands;
    const Layout* operands[max_operands] = {};
    for (std::size_t k = 0; k < call.operands; ++k) operands[k] = &node(first_operand + k).layout;
    for (std::size_t k = 0; k < call.count; ++k) {
      const std::size_t result = k + call.results - first_operand;
      const Pattern pattern =
          rules::custom(signature, operands, result < call.results ? static_cast<int>(result) : 0, {}).pattern;
      const int* labels =
          result < call.results ? pattern.label : pattern.operand[k < first_operand ? k : k - first_operand].label;
      for (int d = 0; d < node(k).layout.dims; ++d) {
        labels_[k][d] = labels[d];
        if (has(split_dims(node(k).layout), d)) split_ |= bit(labels[d]);
      }
      if (is_term(call, k)) terms_ |= bit(static_cast<int>(k));
    }
  }

  // False if this rank has no integers to give it: made-up ones might be no valid indices.
  bool has_integers() const {
    for (std::size_t k = call_.outputs; k < call_.count; ++k) {
      if (!is_floating(part_type(node(k).layout.dtype)) && node(k).box.count == 0 && window(k).count > 0) return false;
    }
    return true;
  }

  // False if it shows nothing: the kernel gave only zeros, or threw even with the real extents.
  TYPESHARD_COLD bool passes() {
    try {
      check_splits();
      for (std::size_t k = call_.outputs; k < call_.count; ++k) {
        if (!has(terms_, static_cast<int>(k))) continue;
        // Small and large, for a kernel that is linear only near zero.
        for (const Number size : {1, 64, 2048}) {
          check_linear(signature_.linearity == Linearity::additive ? terms_ : bit(static_cast<int>(k)), size);
        }
      }
      if (resizes_ && widen()) check_splits();
    } catch (const Refused&) {
      return std::exchange(resizes_, false) && largest_window() <= most_elements && passes();
    }
    return has_seen_values_;
  }

  // Both halves must see the row statistics that the whole does, so those are constants.
  void check_splits() {
    const Assigned constant(statistics_, RowStatistics::constant);
    for (int label = 0; label < max_labels; ++label) {
      if (has(split_, label)) resizes_ ? check_halves(label) : check_exchange(label);
    }
  }

  // A narrow window shows a mean or a maximum that is taken over the piece. It takes a wide one to show what happens
  // only at some positions. Long sums in 16 bits round too much to be compared.
  bool widen() {
    const Index narrow_count = largest_window();
    const Index widest = has_16_bits() ? 64 : most_elements;
    while (width_ < widest && largest_window() <= most_elements) width_ *= 2;
    width_ /= 2;
    return largest_window() > narrow_count;
  }

  Index largest_window() const {
    Index count = 0;
    for (std::size_t k = 0; k < call_.count; ++k) count = max(count, window(k).count);
    return count;
  }

  bool has_16_bits() const {
    bool found = false;
    for (std::size_t k = 0; k < call_.count; ++k) found = found || is_half(node(k).layout.dtype);
    return found;
  }

  const TensorImpl& node(std::size_t k) const { return *call_.arguments[k]; }

  // Along what is split, the elements where this rank's piece starts: at least two, if that is safe.
  Box window(std::size_t k) const {
    Box box = node(k).box;
    for (int d = 0; d < box.dims && resizes_; ++d) {
      if (!has(split_, labels_[k][d])) continue;
      box.extent[d] = min(max(box.extent[d], call_.can_hold_pointer ? 0 : 2), width_);
      box.offset[d] = min(box.offset[d], node(k).layout.extent[d] - box.extent[d]);
    }
    box.count = product(box.extent, 0, box.dims);
    return box;
  }

  // Cut at an odd position, which shows a kernel that goes by parity. All of the window, if k lacks the label.
  Box half(std::size_t k, int label, int which) const {
    Box box = window(k);
    for (int d = 0; d < box.dims; ++d) {
      if (labels_[k][d] != label) continue;
      const Index first = box.extent[d] > 1 ? box.extent[d] / 4 * 2 + 1 : 0;
      box.offset[d] += which * first;
      box.extent[d] = which == 0 ? first : box.extent[d] - first;
    }
    box.count = product(box.extent, 0, box.dims);
    return box;
  }

  static Index random(std::size_t k, Index i, int seed, Index limit) {
    return static_cast<Index>(mix_index(mix_index(mix(0, k), i), seed) >> 33U) % limit;
  }

  // The real values, which are in the kernel's domain, each made a little smaller so that no two are likely to be
  // equal. Zeros become small and positive. Integers stay as they are.
  Pieces sample(int seed) const {
    Pieces pieces;
    for (std::size_t k = 0; k < call_.count; ++k) {
      const TensorImpl& x = node(k);
      HostPiece& piece = pieces.emplace_back(x.layout.dtype, window(k));
      if (k < call_.outputs || piece.box.count == 0) continue;
      if (x.box.count > 0) {
        const Array dense = allocate(x.mesh, x.layout, piece.box, site_);
        const Strides from = row_major_strides(x.box);
        const Strides to = row_major_strides(piece.box);
        Copy loops;
        for (int d = 0; d < x.box.dims; ++d)
          loops.nest(piece.box.extent[d], {x.box.extent[d] > 1 ? from.at[d] : 0, to.at[d]});
        copy(x, *dense, loops);
        x.rank().queue().download(dense->data, piece.data(), dense->bytes());
      }
      for (Index i = 0; i < piece.numbers() && piece.is_inexact(); ++i) {
        const Number value = piece.get(i);
        piece.set(i, (value != 0 ? value : 1) * static_cast<Number>(16 + random(k, i, seed, 16)) / 32);
      }
    }
    return pieces;
  }

  // Runs the kernel on the inputs' windows, or on one half of them along `label`. Returns the outputs.
  Pieces run(const Pieces& given, int label = -1, int which = 0) const {
    Queue& queue = node(0).rank().queue();
    Array arguments[KernelCall::max_arguments];
    for (std::size_t k = 0; k < call_.count; ++k) {
      const TensorImpl& x = *(arguments[k] = allocate(node(k).mesh, node(k).layout, half(k, label, which), site_));
      if (k < call_.outputs) fill_identity(x, Reduction::sum);
      if (k < call_.outputs || x.box.count == 0) continue;
      queue.upload(copy_between(given[k].box, x.box), x.element_size(), given[k].data(), x.data);
    }
    try {
      OpState state(node(0).mesh, site_);
      state.statistics = statistics_;
      call_.run(call_.operation, arguments, state);
    } catch (const std::exception&) {
      throw Refused{};  // NOLINT(hicpp-exception-baseclass)
    }
    Pieces outputs;
    for (std::size_t k = 0; k < call_.outputs; ++k) {
      HostPiece& piece = outputs.emplace_back(arguments[k]->layout.dtype, arguments[k]->box);
      if (piece.box.count > 0) queue.download(arguments[k]->data, piece.data(), arguments[k]->bytes());
    }
    return outputs;
  }

  void check_halves(int label) {
    const Pieces given = sample(0);
    const Pieces whole = run(given);
    const Pieces first = run(given, label, 0);
    const Pieces second = run(given, label, 1);
    for (std::size_t k = 0; k < call_.outputs; ++k) {
      // Each half gives all of a result that is reduced along the label.
      bool is_reduced = !call_.is_backward && signature_.dropped == Dropped::reduced;
      for (int d = 0; d < whole[k].box.dims; ++d) is_reduced = is_reduced && labels_[k][d] != label;
      const Number factor = is_reduced ? -2 : -1;
      compare({{whole[k], whole[k].box, factor}, {first[k], first[k].box, 1}, {second[k], second[k].box, 1}}, false);
    }
  }

  // With fixed extents: what one half adds to the result must not depend on the other.
  void check_exchange(int label) {
    const Pieces a = sample(0);
    Pieces ab = a;
    Pieces ba = sample(1);
    Pieces b = ba;
    for (std::size_t k = call_.outputs; k < call_.count; ++k) {
      const Box second = half(k, label, 1);
      if (half(k, label, 0).count == 0) return;
      if (second.count == a[k].box.count) b[k] = ba[k] = a[k];
      for_each_in(second, a[k], [&](Index i) {
        ab[k].set(i, b[k].get(i));
        ba[k].set(i, a[k].get(i));
      });
    }
    const Pieces y[] = {run(a), run(ab), run(ba), run(b)};
    for (std::size_t k = 0; k < call_.outputs; ++k) {
      const Box& all = y[0][k].box;
      const Box first = half(k, label, 0);
      const Box second = half(k, label, 1);
      const Number is_summed = first.count == all.count ? 1 : 0;
      compare({{y[0][k], all, -1}, {y[1][k], first, 1}, {y[2][k], second, 1}, {y[3][k], all, -is_summed}}, false);
    }
  }

  // A linear kernel takes any values, so these have both signs.
  void check_linear(Mask terms, Number size) {
    Pieces a = sample(0);
    Pieces b = a;
    Pieces sum = a;
    for (std::size_t k = call_.outputs; k < call_.count; ++k) {
      const Index least = is_unsigned(a[k].type()) ? 0 : -3;
      const Number step = a[k].is_inexact() ? size / 2 : size;
      for (Index i = 0; has(terms, static_cast<int>(k)) && i < a[k].numbers(); ++i) {
        // The first are fixed, so that even one element changes sign.
        a[k].set(i, step * static_cast<Number>(least + (i == 0 ? 6 : random(k, i, 1, 7))));
        b[k].set(i, step * static_cast<Number>(least + (i == 0 ? 1 : random(k, i, 2, 7))));
        sum[k].set(i, a[k].get(i) + b[k].get(i));
      }
    }
    const Pieces y[] = {run(sum), run(a), run(b)};
    for (std::size_t k = 0; k < call_.outputs; ++k) {
      const Box& all = y[0][k].box;
      compare({{y[0][k], all, -1}, {y[1][k], all, 1}, {y[2][k], all, 1}}, true);
    }
  }

  // Visits the position in `within` of each number of `box`.
  template <std::invocable<Index> Visit>
  static void for_each_in(const Box& box, const HostPiece& within, Visit visit) {
    for_each_run(copy_between(box, within.box), 0, box.count, [&](Index /*from*/, Index to, Index count) {
      for (Index i = 0; i < count * within.parts(); ++i) visit(to * within.parts() + i);
    });
  }

  struct Term {
    const HostPiece& piece;
    Box box;
    Number factor;
  };

  // The terms must cancel, up to rounding. The first covers all the others.
  void compare(std::initializer_list<Term> terms, bool tests_linearity) {
    const HostPiece& whole = terms.begin()->piece;
    std::vector<Number> sums(to_size(whole.numbers()));
    Number largest = 0;
    for (const Term& term : terms) {
      std::vector<Number> values;
      for_each_in(term.box, term.piece, [&](Index i) { values.push_back(term.piece.get(i)); });
      const Number* value = values.data();
      for_each_in(term.box, whole, [&](Index i) {
        if (__builtin_isfinite(*value) && __builtin_fabsl(*value) > largest) largest = __builtin_fabsl(*value);
        sums[to_size(i)] += term.factor * *value++;
      });
    }
    has_seen_values_ = has_seen_values_ || largest > 0;
    // Integers wrap. A kernel of floats may round as TF32 does, and subnormal numbers have fewer digits.
    const Number least_normal = whole.type() == DType::f16 ? 0x1p-14L : 0x1p-126L;
    const bool is_exact = !whole.is_inexact();
    const Number tolerance = is_exact ? 0 : (largest + least_normal) * (has_16_bits() ? 0x1p-4L : 0x1p-8L);
    const Number modulus = __builtin_ldexpl(1, static_cast<int>(8 * min(size_of(whole.type()), 8)));
    for (const Number sum : sums) {
      const Number error = __builtin_fabsl(is_exact ? __builtin_fmodl(sum, modulus) : sum);
      if (__builtin_isfinite(error) && error > tolerance) refuse(tests_linearity);
    }
  }

  [[noreturn]] void refuse(bool tests_linearity) const {
    fail_on(node(0).rank().index(), site_,
            join({"typeshard: the operation's ", call_.is_backward ? "backward" : "kernel",
                  " does not keep to its signature \"", signature_.dims, "\": ",
                  tests_linearity
                      ? "it is not linear, so the terms of a Partial operand give another result; correct its Linearity"
                      : "cut in two along a dimension that is split, it gives another result; write a dimension "
                        "that it needs whole as a capital, and take positions and sizes from offset<I>() and "
                        "global_extent<I>()"}));
  }

  const KernelCall& call_;
  const Signature& signature_;
  const CallSite& site_;
  int labels_[KernelCall::max_arguments][max_dims] = {};
  // The labels that are split, and the arguments that are Partial.
  Mask split_ = 0;
  Mask terms_ = 0;
  bool resizes_;
  RowStatistics statistics_ = RowStatistics::local;
  Index width_ = narrow_width;
  bool has_seen_values_ = false;
};

}  // namespace typeshard::detail
