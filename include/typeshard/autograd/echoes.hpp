// Which ranks repeat this one's work. The copies of a smaller view, down to single ranks, may each hold their own part
// of a gradient, or the same part again, which must count once where they meet.
#pragma once

#include <cstddef>
#include <utility>

#include "typeshard/autograd/step.hpp"

namespace typeshard::detail::autograd {

// A set of the launch's ranks: those whose copy of a term's mesh holds the same term as ours. Equal sets are one
// object, and null stands for all ranks, which is how a backward pass starts.
struct Echo : Counted {
  explicit Echo(std::size_t ranks) : has(ranks) {}

  FixedArray<bool> has;
  Ref<Echo> next;
};

// Each answer takes time in proportion to the launch, once.
class Echoes {
 public:
  struct Answer {
    const Echo* echo;
    // How many ranks of our copy of the mesh were in the set that was given.
    Index within;
  };

  // Each copy of the loss's mesh has a loss of its own.
  void start_from(const Arrangement& loss) { loss_ = &loss; }
  bool spans_losses(const Arrangement& mesh) const { return !mesh.lies_within(*loss_); }

  // Those of `echo` that lie where we do along these axes of `mesh`.
  const Echo* alike(const Echo* echo, const Arrangement& mesh, Mask axes) { return ask(echo, mesh, axes).echo; }

  // The copies of `mesh` that `echo` touches.
  Answer copies(const Echo* echo, const Arrangement& mesh) {
    return echo == nullptr ? Answer{nullptr, mesh.size()} : ask(echo, mesh, whole_copies);
  }

 private:
  static constexpr Mask whole_copies = bit(max_axes);

  struct Known : Counted {
    const Echo* given = nullptr;
    const Arrangement* mesh = nullptr;
    Mask axes = 0;
    Answer answer{};
    Ref<Known> next;
  };

  Answer ask(const Echo* given, const Arrangement& mesh, Mask axes) {
    for (const Known* known = known_.get(); known != nullptr; known = known->next.get()) {
      if (known->given == given && known->mesh == &mesh && known->axes == axes) return known->answer;
    }
    const Layout& grid = mesh.grid().layout;
    const std::size_t ranks = mesh.order().size();
    const Index own_copy = mesh.copy_of_rank(mesh.rank().index());
    const Index own_place = index_in_group(grid, axes, mesh.coordinate());
    Ref<Echo> echo(new Echo(ranks));
    const FixedArray<bool> touched(ranks);
    Index within = 0;
    for (const int rank : mesh.order()) {
      if (given != nullptr && !given->has[to_size(rank)]) continue;
      touched[to_size(mesh.copy_of_rank(rank))] = true;
      within += mesh.copy_of_rank(rank) == own_copy ? 1 : 0;
      echo->has[to_size(rank)] = index_in_group(grid, axes, mesh.coordinate_of_rank(rank)) == own_place;
    }
    for (const int rank : mesh.order()) {
      if (axes == whole_copies) echo->has[to_size(rank)] = touched[to_size(mesh.copy_of_rank(rank))];
    }
    Ref<Known> known(new Known);
    known->given = given;
    known->mesh = &mesh;
    known->axes = axes;
    known->answer = {interned(std::move(echo)), within};
    known->next = std::move(known_);
    known_ = std::move(known);
    return known_->answer;
  }

  const Echo* interned(Ref<Echo> echo) {
    bool is_all = true;
    for (const bool member : echo->has) is_all = is_all && member;
    if (is_all) return nullptr;
    for (const Echo* old = echoes_.get(); old != nullptr; old = old->next.get()) {
      if (__builtin_memcmp(old->has.begin(), echo->has.begin(), echo->has.size()) == 0) return old;
    }
    echo->next = std::move(echoes_);
    echoes_ = std::move(echo);
    return echoes_.get();
  }

  const Arrangement* loss_ = nullptr;
  Ref<Echo> echoes_;
  Ref<Known> known_;
};

}  // namespace typeshard::detail::autograd
