// What a capture has recorded, and how its replay puts work on streams.
#pragma once

#include "machine.hpp"

namespace doubles {

// A point in a captured stream.
struct Mark {
  std::size_t lane = 0;
  std::uint64_t position = 0;
};

// Either work, or a wait for another lane.
struct Node {
  std::size_t lane;
  std::function<Work()> make;
  Mark after;
};

struct Capture {
  struct Lane {
    Stream* stream;
    std::uint64_t issued = 0;
    // The position of the last real work; and how far each lane is known to have come.
    std::uint64_t worked = 0;
    std::map<std::size_t, std::uint64_t> seen{};
  };

  std::vector<Lane> lanes;
  std::vector<Node> nodes;
  bool is_open = true;
  // Made from it and not yet destroyed, executable or not.
  int graphs = 0;
  bool has_collectives = false;
};

void enqueue(Stream& stream, Work work);
void enqueue_wait(Stream& stream, Stream& other, std::uint64_t position);
// NCCL's kernels on one GPU can deadlock unless something orders them.
void number_collective(Stream& stream);

}  // namespace doubles
