// Redistributes a quantised tensor. Whole groups travel, as they are, so nothing is rounded again.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "typeshard/quant/piece.hpp"
#include "typeshard/runtime/neighbor_exchange.hpp"

namespace typeshard::detail::quant {

// What one rank gives to another, or to itself. A group that several have comes from the one with its first value.
class Delivery {
 public:
  // The receiver has `had`, and needs `wanted`.
  TYPESHARD_COLD Delivery(const Coverage& sender, const Coverage& had, const Coverage& wanted, bool is_own) {
    for (const Run& run : sender.rows) {
      for (const Run& part : within(wanted.rows, {run.global, run.count}))
        rows_.push_back({{part.global, run.local + part.global - run.global, part.count}, part.local});
    }
    // Two ranks have the same rows, or none in common.
    const bool has_rows = !rows_.empty() && !had.rows.empty() && had.rows[0].global == sender.rows[0].global;
    for (std::size_t g = 0; g < wanted.groups.size(); ++g) {
      const auto found = std::ranges::lower_bound(sender.groups, wanted.groups[g]);
      if (found == sender.groups.end() || *found != wanted.groups[g]) continue;
      const Index own = found - sender.groups.begin();
      const bool is_lacking = !has_rows || !std::ranges::binary_search(had.groups, *found);
      if (is_own || (is_lacking && sender.columns[to_size(own)].begin == 0)) groups_.emplace_back(own, g);
    }
  }

  static Index group_bytes(const Encoding& e) { return 4 * e.bits + e.own().bytes() + e.shared().bytes(); }

  Index bytes(const std::vector<Section>& sections) const {
    Index total = 0;
    for (const Section& section : sections) {
      for (const auto& [run, local] : rows_) {
        for (const Run& part : within({run}, section.global))
          total += part.count * std::ssize(groups_) * group_bytes(section.format->encoding);
      }
    }
    return total;
  }

  // Calls visit(row, group) with pairs of the sender's number and the receiver's.
  template <class Visit>
  void for_each(const Section& section, const Visit& visit) const {
    for (const auto& [run, local] : rows_) {
      for (const Run& part : within({run}, section.global)) {
        for (Index row = part.local; row < part.local + part.count; ++row) {
          for (const auto& group : groups_) visit(std::pair(row, row - run.local + local), group);
        }
      }
    }
  }

 private:
  std::vector<std::pair<Run, Index>> rows_;
  std::vector<std::pair<Index, Index>> groups_;
};

class Move {
 public:
  // Ranks get what they lack from those that hold the other parts of their replica of x.
  TYPESHARD_COLD Move(const TensorImpl& x, const DeviceMesh& mesh, Piece& to, const CallSite& site)
      : x_(x), from_(piece_of(x)), to_(to), site_(site) {
    for (Index member = 0; member < group_size(from_.held, axes_); ++member) {
      const Coordinate at = group_member(from_.held, axes_, x.mesh.coordinate(), member);
      const Coordinate there = mesh.coordinate_of_rank(x.mesh.rank_at(at));
      communicates_ = communicates_ || !contains(box_of(from_.held, at), box_of(to.held, there));
      members_.emplace_back(at, there);
    }
  }

  TYPESHARD_COLD void run() {
    if (!communicates_ && from_.inputs == to_.inputs && std::ranges::equal(from_.box.offset, to_.box.offset) &&
        std::ranges::equal(from_.box.extent, to_.box.extent)) {
      to_.sections = from_.sections;
      return;
    }
    std::vector<std::byte> received = communicates_ ? exchange() : std::vector<std::byte>();
    const Delivery own(from_, from_, to_, true);
    for (const Section& section : from_.sections) {
      const HostSection source(rank_, section), result(rank_, to_, section.global, *section.format, site_);
      Group group{};
      if (result.has_data()) {
        own.for_each(section, [&](auto row, auto g) {
          source.get(row.first, g.first, group);
          result.set(row.second, g.second, group);
        });
        for (auto& [delivery, next] : incoming_) {
          delivery.for_each(section, [&, &at = next](auto row, auto g) {
            for_each_part(section, group, [&](void* part, std::size_t size) {
              std::memcpy(part, &received[std::exchange(at, at + size)], size);
            });
            result.set(row.second, g.second, group);
          });
        }
      }
      to_.sections.push_back(result.finish());
    }
  }

 private:
  template <class Visit>
  static void for_each_part(const Section& section, Group& group, const Visit& visit) {
    const Encoding& e = section.format->encoding;
    if (e.own().count > 0) visit(group.own, to_size(e.own().bytes()));
    if (e.shared().count > 0) visit(group.shared, to_size(e.shared().bytes()));
    visit(group.words, 4 * to_size(e.bits));
  }

  TYPESHARD_COLD std::vector<std::byte> exchange() {
    MessageList list(x_.mesh, axes_);
    std::vector<std::pair<Delivery, std::size_t>> outgoing;
    Index bytes[2] = {};
    std::vector<Coverage> had, wanted;
    // A GPU's transport keeps a plan for each purpose, and needs a bound on the messages that is the same on all.
    Digest purpose = mix_index(mix_layout(0, to_.held), from_.inputs);
    Index most_groups = 0, longest = 0;
    for (const auto& [at, there] : members_) {
      had.emplace_back(from_.held, at, from_.inputs);
      const Box& box = wanted.emplace_back(to_.held, there, to_.inputs).box;
      for (int d = 0; d < box.dims; ++d) purpose = mix_index(purpose, box.offset[d]);
      most_groups = max(most_groups, product(box.extent, 0, box.dims - to_.inputs) * std::ssize(wanted.back().groups));
    }
    const auto between = [&](std::size_t from, std::size_t to) {
      return Delivery(had[from], had[to], wanted[to], false);
    };
    const std::size_t self = to_size(index_in_group(from_.held, axes_, x_.mesh.coordinate()));
    for (std::size_t peer = 0; peer < members_.size(); ++peer) {
      if (peer == self) continue;
      const Index out = outgoing.emplace_back(between(self, peer), bytes[0]).first.bytes(from_.sections);
      const Index in = incoming_.emplace_back(between(peer, self), bytes[1]).first.bytes(from_.sections);
      Index theirs = 0;
      for (std::size_t other = 0; in > 0 && other < self; ++other)
        theirs += other != peer ? between(peer, other).bytes(from_.sections) : 0;
      list.send(members_[peer].first, dense_copy(out, std::exchange(bytes[0], bytes[0] + out)));
      list.receive(members_[peer].first, dense_copy(in, theirs, std::exchange(bytes[1], bytes[1] + in)));
    }
    Queue& queue = rank_.queue();
    std::vector<std::byte> host(queue.holds_data() ? to_size(bytes[0]) : 0);
    for (const Section& section : from_.sections) {
      purpose =
          mix_text(mix_index(mix_index(purpose, section.global.offset), section.global.extent), section.format->name);
      longest = max(longest, most_groups * Delivery::group_bytes(section.format->encoding));
      const HostSection source(rank_, section);
      Group group{};
      for (auto& [delivery, next] : outgoing) {
        if (!source.has_data()) break;
        delivery.for_each(section, [&, &at = next](auto row, auto g) {
          source.get(row.first, g.first, group);
          for_each_part(section, group, [&](const void* part, std::size_t size) {
            std::memcpy(&host[std::exchange(at, at + size)], part, size);
          });
        });
      }
    }
    const Workspace sent(rank_, bytes[0], site_), received(rank_, bytes[1], site_);
    if (!host.empty()) queue.upload(dense_copy(bytes[0]), 1, host.data(), sent.data());
    NeighborExchange(rank_, list.transfer(as_type(from_.held, DType::u8), purpose, longest))
        .run(sent.data(), received.data(), x_.lineage, site_);
    host.resize(queue.holds_data() ? to_size(bytes[1]) : 0);
    if (!host.empty()) queue.download(received.data(), host.data(), bytes[1]);
    return host;
  }

  const TensorImpl& x_;
  const Piece& from_;
  Piece& to_;
  const CallSite& site_;
  Rank& rank_ = x_.rank();
  Mask axes_ = shard_axes(from_.held);
  bool communicates_ = false;
  // Each one's coordinate on x's mesh, and on the other.
  std::vector<std::pair<Coordinate, Coordinate>> members_;
  // With where each one's next byte is.
  std::vector<std::pair<Delivery, std::size_t>> incoming_;
};

// `inputs`, unless it is 0, makes rows of the same length from more dimensions or fewer.
TYPESHARD_COLD inline Array moved(const TensorImpl& x, const DeviceMesh& mesh, const Layout& to, const CallSite& site,
                                  int inputs = 0) {
  Ref<Piece> piece = piece_of(x).like(mesh, to, inputs > 0 ? inputs : piece_of(x).inputs);
  Move(x, mesh, *piece, site).run();
  return array_with(storage_of(x.rank(), std::move(piece), site), mesh, to);
}

inline Array Piece::sliced(const TensorImpl& x, const Layout& to, const CallSite& site) const {
  return moved(x, x.mesh, to, site);
}

// Onto `target`, or x's own mesh if that is null.
TYPESHARD_COLD inline Array redistribute(const Array& x, const DeviceMesh* target, Packed placements,
                                         const CallSite& site) {
  const Traced traced = operation_span(site);
  const OpScope scope(described(x, site).rank(), site);
  const DeviceMesh& source = enter({&x}, site);
  const DeviceMesh& mesh = target != nullptr ? *target : source;
  if (&mesh.rank() != &source.rank()) refuse_meshes(source, mesh, site);
  const Layout to = with_placements(replicated_over(x->layout, mesh), placements);
  if (mesh.rank().checks() && mesh.size() > source.size()) verify_sizes(mesh, to, site);
  return finished(scope, moved(*x, mesh, to, site), site);
}

}  // namespace typeshard::detail::quant
