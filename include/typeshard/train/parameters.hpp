// Parameters: a model's tensors by name, as used by optimizers, FSDP and checkpoints.
#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "typeshard/sharding/errors.hpp"
// Included after the error messages, so that a compile error shows a short chain of includes.
#include "typeshard/autograd/engine.hpp"
#include "typeshard/tensor/local_tensor.hpp"

namespace typeshard {
namespace op {

/// Tensor. Listing it among a model's parameters.
struct parameter {
  template <AnyTensor X>
  static constexpr InferResult infer() {
    if (Traits<X>::is_refused) return Status{already_refused};
    if (!MeshTensor<X>) return Status{rule::local_parameter};
    if (!is_number(Traits<X>::declared.dtype))
      return rules::has_operation(Traits<X>::declared.dtype, kinds::numbers, rule::needs_number);
    return partial_axes(Traits<X>::declared) == 0 ? Status{} : Status{rule::partial_parameter};
  }
};

}  // namespace op

namespace detail {

template <class X>
concept Sequence = requires(const X& parts) { parts.begin() != parts.end(); };

template <class X>
concept Optional = requires(const X& part) {
  static_cast<bool>(part);
  *part;
};

// Deliberately wide, so that `add` can reject a type that is not a model with the library's own message.
template <class X>
concept Listable = std::is_class_v<X> || std::is_pointer_v<X> || std::is_array_v<X>;

// `Self` provides `take<Device, Element, IsTrained>(name, handle, site)` and the constant `needs_names`.
template <class Self>
class ParameterVisitor {
 public:
  template <Listable Part>
  void add(std::string_view name, const Part& part, SourceLocation where = {}) {
    if constexpr (AnyTensor<Part>) {
      list<true>(name, part, where);
    } else if constexpr (requires { part.parameters(std::declval<Self&>()); }) {
      const auto scope = enter(name);
      part.parameters(static_cast<Self&>(*this));
    } else if constexpr (Sequence<Part> || std::is_array_v<Part>) {
      const auto scope = enter(name);
      Index i = 0;
      for (const auto& element : part) add(Self::needs_names ? std::to_string(i++) : std::string(), element, where);
    } else if constexpr (Optional<Part>) {
      if (part) add(name, *part, where);
    } else {
      CompileError<rule::not_a_model.id, op::parameter, Part>::raise();
    }
  }

  template <AnyTensor X>
  void buffer(std::string_view name, const X& tensor, SourceLocation where = {}) {
    list<false>(name, tensor, where);
  }

 private:
  friend Self;
  ParameterVisitor() = default;

  // Appends a name to the dotted path for as long as the result lives.
  Assigned<std::string> enter(std::string_view name) {
    if (!Self::needs_names) return {path_, {}};
    return {path_, path_ + (path_.empty() || name.empty() ? "" : ".") + std::string(name)};
  }

  template <bool IsTrained, AnyTensor X>
  auto list(std::string_view name, const X& x, SourceLocation where) {
    using Inferred = Infer<op::parameter, X>;
    if constexpr (Inferred::ok) {
      if (!x.has_value()) return;
      const auto scope = enter(name);
      static_cast<Self&>(*this).template take<typename X::device_type, typename X::element_type, IsTrained>(
          path_, x, {"a list of parameters", where});
    } else {
      Reason<Inferred>::raise();
    }
  }

  std::string path_;
};

// The library's single reference to a parameter, shared by all lists, optimizers and tied weights. Any other reference
// to the tensor therefore belongs to the program.
class SharedHandle : public Counted {
 public:
  static Ref<SharedHandle> of(const Array& x) {
    return x->held != nullptr ? Ref<SharedHandle>::share(static_cast<SharedHandle&>(*x->held))
                              : Ref<SharedHandle>(new SharedHandle(x));
  }
  ~SharedHandle() { handle->held = nullptr; }

  const Array handle;

 private:
  explicit SharedHandle(Array x) : handle(std::move(x)) { handle->held = this; }
};

struct Listed {
  std::string name;
  // The other names of a tied weight.
  std::vector<std::string> aliases;
  Ref<SharedHandle> held;
  // One for each data member of the model that was listed with this tensor.
  std::vector<Ref<Binding>> members;
  // Turns on requires_grad. Null for a buffer.
  void (*track)(const Array& x, const CallSite& site) = nullptr;

  // The tensor that the model holds.
  const Array& handle() const { return held->handle; }
  bool is_trained() const { return track != nullptr; }
  bool is_frozen() const { return handle()->is_frozen; }
  // The tensor that has the data: under FSDP, the shard. Call `prepare_write` before writing it.
  const Array& value() const { return autograd::stored(handle()); }
  // Has the layout of `value()`, or is empty if there is no gradient yet. Assigning an empty array frees the gradient.
  Array& gradient(const CallSite& site) const {
    autograd::GradNode& leaf = autograd::finished_leaf(*value(), site);
    if (leaf.is_placeholder && leaf.gradient && leaf.gradient->version == 0) leaf.gradient = {};
    return leaf.gradient;
  }
};

}  // namespace detail

/// The tensors that a model lists in its member `void parameters(auto& list) const`, which calls
/// `list.add(name, part)` for each tensor, layer, or range or pointer of those, and `list.buffer(name, tensor)` for
/// what is saved but not trained. Names join with dots. Empty handles are left out, and a tensor that is listed twice
/// counts once. The list shares the model's handles, so it does not see one that is assigned later.
class Parameters : public detail::ParameterVisitor<Parameters> {
 public:
  Parameters() = default;

  template <detail::Listable Model>
    requires(!std::same_as<Model, Parameters>)
  Parameters(const Model& model, detail::SourceLocation where = {}) {
    add("", model, where);
  }

  std::vector<std::string> names() const {
    std::vector<std::string> all;
    all.reserve(entries_.size());
    for (const detail::Listed& entry : entries_) all.push_back(entry.name);
    return all;
  }

  /// The tensors for which `keep(name)` is true, such as those to train, or to decay.
  template <std::predicate<const std::string&> Keep>
  Parameters filter(Keep keep) const {
    Parameters kept;
    for (const detail::Listed& entry : entries_) {
      if (keep(entry.name)) kept.insert(entry, {"filter", detail::SourceLocation{}});
    }
    return kept;
  }

  /// Makes every parameter require gradients, frozen or not. Buffers are left alone.
  void requires_grad(detail::SourceLocation where = {}) const {
    for (const detail::Listed& entry : entries_) {
      if (entry.is_trained()) entry.track(entry.handle(), {"requires_grad", where});
    }
  }

  /// Stops computing gradients, and frees them. Optimizers skip these parameters until `requires_grad()`.
  void freeze(detail::SourceLocation where = {}) const {
    for (const detail::Listed& entry : entries_) {
      if (entry.is_trained() || entry.value()->origin) detail::autograd::freeze(entry.handle(), {"freeze", where});
    }
  }

  /// Frees every gradient.
  void zero_grad(detail::SourceLocation where = {}) const {
    for (const detail::Listed& entry : entries_)
      detail::autograd::forget_gradient(entry.handle(), {"zero_grad", where});
  }

 private:
  friend class detail::ParameterVisitor<Parameters>;
  friend const std::vector<detail::Listed>& entries_of(const Parameters& list) { return list.entries_; }

  static constexpr bool needs_names = true;

  template <detail::Device D, Element T, bool IsTrained>
  void take(const std::string& name, const detail::base::Handle& x, const detail::CallSite& site) {
    described(array_of(x), site);
    detail::Listed entry{name, {}, detail::SharedHandle::of(array_of(x)), {binding_of(x)}};
    if constexpr (IsTrained && detail::Floating<T>) entry.track = detail::autograd::track<D, T>;
    insert(entry, site);
    label(*entry.value(), detail::Holding::parameters);
  }

  void insert(const detail::Listed& entry, const detail::CallSite& site) {
    entry.handle()->rank().require_current(site);
    const auto [known, is_new] = by_handle_.try_emplace(entry.handle().get(), entries_.size());
    const auto [named, is_free] = by_name_.try_emplace(entry.name, known->second);
    if (named->second != known->second) {
      if (is_new) by_handle_.erase(known);
      detail::fail_on(entry.handle()->rank().index(), site, "typeshard: two tensors are listed under one name",
                      detail::join({"'", entry.name, "'"}));
    }
    if (is_new) {
      entries_.push_back(entry);
    } else if (is_free) {
      detail::Listed& first = entries_[known->second];
      first.aliases.push_back(entry.name);
      first.members.insert(first.members.end(), entry.members.begin(), entry.members.end());
    }
  }

  std::vector<detail::Listed> entries_;
  std::unordered_map<const detail::TensorImpl*, std::size_t> by_handle_;
  std::unordered_map<std::string, std::size_t> by_name_;
};

}  // namespace typeshard
