// Groups of ranks are told apart by digests alone, so lists of small numbers must not collide.
#include "typeshard/core/hash.hpp"

#include <doctest/doctest.h>

#include <set>

TEST_CASE("every group among 14 ranks has its own digest, and so has each of its first rounds") {
  using namespace typeshard::detail;
  constexpr unsigned ranks = 14;
  constexpr unsigned rounds = 4;
  std::set<Digest> seen;
  for (unsigned members = 1; members < 1U << ranks; ++members) {
    Digest group = 0;
    for (unsigned rank = 0; rank < ranks; ++rank) group = (members >> rank) % 2 != 0 ? mix(group, rank) : group;
    for (unsigned round = 0; round < rounds; ++round) seen.insert(mix(group, round));
  }
  CHECK(seen.size() == ((1U << ranks) - 1) * rounds);
}
