// All-to-all with data-dependent row counts, as MPI_Alltoallv.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "typeshard/runtime/send_recv.hpp"

namespace typeshard::detail {

// The rows that pass between this rank and one member of its group, on their way out.
struct RaggedLane {
  Index sent, received;
  // Where our rows start among those that the member sends: on the way out, and on the way back.
  Index first_out, first_back;
  // Of the counts that the member sends to all, and so the same on every rank.
  Index longest;
  std::uint64_t digest;
};

// How many rows this rank exchanges with each member of its group over `axes`.
struct RaggedRoutes {
  enum class Way : std::uint8_t { out, back };

  const DeviceMesh* mesh = nullptr;
  Mask axes = 0;
  Index members = 1;
  Index self = 0;
  std::vector<RaggedLane> lanes;

  RaggedRoutes(const DeviceMesh& on, Mask along)
      : mesh(&on),
        axes(along),
        members(group_size(on.grid().layout, along)),
        self(index_in_group(on.grid().layout, along, on.coordinate())) {}

  Coordinate member(Index i) const { return group_member(mesh->grid().layout, axes, mesh->coordinate(), i); }

  // The number of rows that this rank receives; on the way back, as many as it sent.
  Index arriving(Way way) const {
    Index total = 0;
    for (const RaggedLane& lane : lanes) total += way == Way::out ? lane.received : lane.sent;
    return total;
  }
};

// An asynchronous exchange of the rows of a rank-local matrix. Sent and received rows are ordered by member. Counts as
// one collective and owns its buffers; the destructor waits for completion.
class RaggedExchange {
 public:
  [[gnu::noinline]] RaggedExchange(const RaggedRoutes& routes, RaggedRoutes::Way way, Array sent, Overlap overlap,
                                   const CallSite& site)
      : state_(sent->rank(), {}) {
    Layout layout = sent->layout;
    layout.extent[0] = routes.arriving(way);
    state_.result = allocate(sent->mesh, layout, whole_box(layout), site);
    state_.source = sent->storage;
    plan(routes, way, *sent);
    const Transfer& t = state_.transfer;
    state_.start({&t, sent->data, state_.result->data, nullptr, t.signature, site}, overlap,
                 state_.result->box.count - t.own().incoming.size());
  }

  Array wait() { return state_.wait(); }

 private:
  // The ranges exchanged with each member, in elements. A `Run` is a tenth of the size of a `Member`.
  struct Runs final : MemberSource {
    struct Run {
      int rank;
      Range sent;
      Range received;
      // Where what we receive starts in the member's source.
      Index first;
    };

    Runs(std::size_t members, std::size_t own, const Box& source, const Box& result)
        : runs(members), self(own), held(source), needed(result) {}

    int rank(std::size_t i) const override { return runs[i].rank; }

    Member member(std::size_t i) const override {
      const Run& run = runs[i];
      return {run.rank, i == self ? held : Box{}, i == self ? needed : Box{},
              dense_copy(run.received.extent, run.first, run.received.offset), run.sent};
    }

    FixedArray<Run> runs;
    std::size_t self;
    Box held, needed;
  };

  void plan(const RaggedRoutes& routes, RaggedRoutes::Way way, const TensorImpl& x) {
    const Index length = x.layout.extent[1];
    Transfer& t = state_.transfer;
    t = {Collective::all_to_all, x.element_size(), {}, static_cast<int>(routes.self)};
    Ref<Runs> all(new Runs(to_size(routes.members), to_size(routes.self), x.box, state_.result->box));
    t.axes = routes.axes;
    t.from = t.to = with_shape(routes.mesh->grid().layout, x.layout.dtype, {2, {dyn, length}});
    t.from_names = t.to_names = routes.mesh->names();
    t.signature = mix_index(mix_layout(mix_text(0, "ragged"), t.from), static_cast<Index>(way));
    t.longest_run = 0;
    const bool is_out = way == RaggedRoutes::Way::out;
    Index sent = 0;
    Index received = 0;
    for (Index m = 0; m < routes.members; ++m) {
      Runs::Run& member = all->runs[to_size(m)];
      member.rank = routes.mesh->rank_at(routes.member(m));
      t.group = mix_index(t.group, member.rank);
      const RaggedLane& lane = routes.lanes[to_size(m)];
      t.signature = mix(t.signature, lane.digest);
      t.longest_run = max(t.longest_run, lane.longest * length);
      member.sent = {sent, (is_out ? lane.sent : lane.received) * length};
      member.received = {received, (is_out ? lane.received : lane.sent) * length};
      member.first = (is_out ? lane.first_out : lane.first_back) * length;
      sent += member.sent.extent;
      received += member.received.extent;
    }
    const bool stores = is_worth_storing(routes.members, static_cast<Index>(routes.mesh->order().size()));
    t.members = Members(all.release(), to_size(routes.members), to_size(routes.self), stores);
  }

  PendingTransfer state_;
};

inline Array exchange_rows(const RaggedRoutes& routes, RaggedRoutes::Way way, Array sent, const CallSite& site) {
  return RaggedExchange(routes, way, std::move(sent), Overlap::none, site).wait();
}

}  // namespace typeshard::detail
