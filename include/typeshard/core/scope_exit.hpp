// Runs a function when a scope ends, however it ends.
#pragma once

namespace typeshard::detail {

template <class Action>
class ScopeExit {
 public:
  explicit ScopeExit(Action action) : action_(action) {}
  ScopeExit(const ScopeExit&) = delete;
  ~ScopeExit() { action_(); }

 private:
  const Action action_;
};

}  // namespace typeshard::detail
