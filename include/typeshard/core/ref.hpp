// An intrusive shared pointer, which compiles to far less code for each type than std::shared_ptr.
#pragma once

#include <atomic>
#include <utility>

#include "typeshard/core/error.hpp"

namespace typeshard::detail {

// The base of what a Ref points to. A new object starts with the one reference that Ref's constructor takes over.
class Counted {
 public:
  // Whether the reference count exceeds `known`.
  bool is_shared(int known = 1) const { return references_.load(std::memory_order_acquire) > known; }

 private:
  template <class T>
  friend class Ref;
  std::atomic<int> references_{1};
};

// A type-erased base: lets a Ref own an object whose type, and whose code, only some programs need.
struct Erased : Counted {
  virtual ~Erased() = default;

  // Out of line, or g++ would devirtualize the call and compile every destructor that it might reach.
  [[gnu::noinline]] static void dispose(Erased* object) { delete object; }
};

template <class T>
class Ref {
 public:
  Ref() = default;
  explicit Ref(T* created) : object_(created) {}
  constexpr Ref(const Ref& other) noexcept : object_(retained(other.object_)) {}
  constexpr Ref(Ref&& other) noexcept : object_(other.object_) { other.object_ = nullptr; }
  // Not one operator that takes a value: clang 14 does not destroy the argument of `x = {}` in a template.
  constexpr Ref& operator=(const Ref& other) noexcept {  // NOLINT(bugprone-unhandled-self-assignment)
    Ref(other).swap(*this);
    return *this;
  }
  constexpr Ref& operator=(Ref&& other) noexcept {
    Ref(std::move(other)).swap(*this);
    return *this;
  }
  constexpr ~Ref() {
    if (object_ != nullptr) drop(object_);
  }

  static Ref share(T& object) { return Ref(retained(&object)); }

  // Returns the pointer without dropping the reference, which Ref's constructor can take over again.
  T* release() { return std::exchange(object_, nullptr); }

  constexpr void swap(Ref& other) noexcept { std::swap(object_, other.object_); }
  T* get() const { return object_; }
  constexpr T* operator->() const { return object_; }
  T& operator*() const { return *object_; }
  constexpr explicit operator bool() const { return object_ != nullptr; }

 private:
  // A sole owner cannot race with anyone, so it skips the atomic decrement.
  [[gnu::noinline]] static void drop(T* object) {
    if (object->Counted::is_shared() && object->references_.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
    if constexpr (requires { T::dispose(object); }) {
      T::dispose(object);
    } else {
      delete object;
    }
  }

  static constexpr T* retained(T* object) {
    if (object != nullptr) object->references_.fetch_add(1, std::memory_order_relaxed);
    return object;
  }

  T* object_ = nullptr;
};

}  // namespace typeshard::detail
