// Collectives between processes on simulated hosts: their values, their bits and their messages.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <fstream>
#include <iterator>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "processes.hpp"

namespace {

using namespace typeshard;
using support::Line;
using support::OnCluster;
using support::Plane;
using R = Replicate;
using S0 = Shard<0>;
using S1 = Shard<1>;
using Matrix = Shape<dyn, dyn>;

float ramp(Index i, Index j) { return static_cast<float>((i * 131 + j * 17) % 2001 - 1000); }

// This rank's term of a matrix: its share of `ramp`, a whole number.
auto term_of(const Line& mesh, const Matrix& shape) {
  const Index rows = Index{shape.extent<0>()};
  const Index columns = Index{shape.extent<1>()};
  std::vector<float> term;
  for (Index i = 0; i < rows * columns; ++i) {
    const auto noise = [&](Index rank) { return static_cast<float>(rank % mesh.size() * (i % 7) % 5); };
    const bool is_decisive = i % mesh.size() == mesh.rank();
    term.push_back((is_decisive ? ramp(i / columns, i % columns) : 0) + noise(mesh.rank()) - noise(mesh.rank() + 1));
  }
  return from_local<Partial<>>(mesh, shape, View{term.data(), LocalShape<dyn, dyn>{rows, columns}});
}

void check_every_collective(const Line& mesh, const Matrix& shape) {
  const auto whole = support::piece(tabulate<R>(mesh, shape, ramp));
  const auto rows = tabulate<S0>(mesh, shape, ramp);
  const auto columns = tabulate<S1>(mesh, shape, ramp);
  const auto pending = term_of(mesh, shape);
  CHECK((support::piece(redistribute<R>(columns)) == whole));
  CHECK((support::piece(redistribute<S1>(rows)) == support::piece(columns)));
  CHECK((support::piece(redistribute<S1>(pending)) == support::piece(columns)));
  CHECK((support::piece(redistribute<R>(pending)) == whole));
}

using Functions = std::map<std::string, int>;

struct Seen {
  // The size of the communicator that each was called on.
  Functions functions;
  long long bytes_received = 0;
};

template <class F>
Seen calls_of(F&& action) {
  support::take_mpi_calls();
  action();
  Seen seen;
  for (const support::MpiCall& call : support::take_mpi_calls()) {
    seen.functions[call.function] = call.ranks;
    seen.bytes_received += call.bytes_received;
  }
  return seen;
}

// One rank's term of a vector of equal elements.
template <class Op = Sum, class T>
auto constant_term(const Line& mesh, T value) {
  const std::vector<T> term(37, value);
  return from_local<Partial<Op>>(mesh, Shape<37>{}, View{term.data(), LocalShape<37>{}});
}

// `large` + 1 is `large` in T, so a sum that is rounded on the way loses the ones.
template <class T>
void check_rounded_once(const Line& mesh, float large) {
  const float terms[] = {large, 1, 1, -large};
  const auto pending = constant_term(mesh, T(terms[mesh.rank()]));
  for (const T value : support::piece(redistribute<R>(pending))) CHECK(float{value} == 2);
  for (const T value : support::piece(redistribute<S0>(pending))) CHECK(float{value} == 2);
}

}  // namespace

TEST_CASE("collectives of many rounds are right however the ranks lie on hosts") {
  for (const char* hosts : {"aaaaaa", "aaabbb", "ababab", "abbbbb", "aabbbc", "abcdef"}) {
    const OnCluster cluster({hosts});
    support::on_mesh<Line>({6}, [](const Line& mesh) { check_every_collective(mesh, Matrix{1031, 523}); });
  }
}

TEST_CASE("collectives are right when the threads of a process share them out") {
  for (const char* hosts : {"aa", "aab"}) {
    const OnCluster cluster({hosts});
    support::on_mesh<Line>({static_cast<Index>(std::string(hosts).size())}, [](const Line& mesh) {
      const detail::cpu::Team team(3, false);
      check_every_collective(mesh, Matrix{1031, 523});
      check_every_collective(mesh, Matrix{3, 200003});
    });
  }
}

TEST_CASE("a transfer beyond the size of a message goes in several, none of them beyond it") {
  for (const char* hosts : {"aaabbb", "abbbbb", "abcdef"}) {
    const OnCluster cluster({hosts, true});
    support::take_mpi_calls();
    support::on_mesh<Line>({6}, [](const Line& mesh) {
      check_every_collective(mesh, Matrix{61, 43});
      check_every_collective(mesh, Matrix{3, 4});
      long long total = 0;
      for (const support::MpiCall& call : support::take_mpi_calls()) {
        CHECK(call.bytes_sent <= support::tiny_step_bytes);
        CHECK(call.bytes_received <= support::tiny_step_bytes);
        total += call.bytes_received;
      }
      CHECK(total > 4 * support::tiny_step_bytes);
    });
  }
}

TEST_CASE("ranks on one host send no data through MPI") {
  support::on_mesh<Line>({4}, [](const Line& mesh) {
    CHECK(calls_of([&] { check_every_collective(mesh, Matrix{100, 100}); }).functions.empty());
  });
}

TEST_CASE("a plan's collective is called on its own group, and an exchange is point-to-point") {
  const OnCluster cluster({"abcdef"});
  support::on_mesh<Plane>({2, 3}, [](const Plane& mesh) {
    const auto x =
        tabulate<S0, S1>(mesh, Shape<12, 12, 12>{}, [](Index i, Index j, Index k) { return ramp(i + k, j); });
    CHECK(calls_of([&] { redistribute<R, S1>(x); }).functions == Functions{{"MPI_Iallgatherv", 2}});
    CHECK(calls_of([&] { redistribute<S0, R>(x); }).functions == Functions{{"MPI_Iallgatherv", 3}});
    CHECK(calls_of([&] { redistribute<R, R>(x); }).functions == Functions{{"MPI_Iallgatherv", 6}});
    CHECK(calls_of([&] { redistribute<S0, Shard<2>>(x); }).functions == Functions{{"MPI_Ialltoallv", 3}});
    CHECK(calls_of([&] { redistribute<S1, S0>(x); }).functions == Functions{{"MPI_Irecv", 2}});
  });
}

TEST_CASE("a host receives each byte of a gather, a sum or an exchange once") {
  const OnCluster cluster({"aaabbb"});
  constexpr long long bytes = 60LL * 60 * 4;
  support::on_mesh<Line>({6}, [&](const Line& mesh) {
    const auto rows = tabulate<S0>(mesh, Matrix{60, 60}, ramp);
    const auto pending = term_of(mesh, Matrix{60, 60});
    CHECK(3 * calls_of([&] { redistribute<R>(rows); }).bytes_received == bytes / 2);
    CHECK(3 * calls_of([&] { redistribute<S0>(pending); }).bytes_received == bytes / 2);
    CHECK(3 * calls_of([&] { redistribute<R>(pending); }).bytes_received == bytes);
  });
  support::on_mesh<Plane>({2, 3}, [&](const Plane& mesh) {
    // The three ranks of a host need the same columns, half of which are on the other host.
    const auto x = tabulate<S0, S1>(mesh, Matrix{60, 60}, ramp);
    const long long received = calls_of([&] { redistribute<S1, R>(x); }).bytes_received;
    CHECK(received == (mesh.coordinate(support::tp{}) == 0 ? bytes / 4 : 0));
    CHECK((support::piece(redistribute<S1, R>(x)) == support::piece(tabulate<S1, R>(mesh, Matrix{60, 60}, ramp))));
  });
}

TEST_CASE("16-bit sums are rounded once, also across hosts") {
  for (const char* hosts : {"aaaaaa", "aabbcc", "abbbcc", "abcdef"}) {
    const OnCluster cluster({hosts});
    support::on_mesh<Line>({4}, [](const Line& mesh) {
      check_rounded_once<bf16>(mesh, 256);
      check_rounded_once<f16>(mesh, 2048);
    });
  }
}

TEST_CASE("a maximum across hosts keeps a NaN") {
  const OnCluster cluster({"aabbcc"});
  support::on_mesh<Line>({4}, [](const Line& mesh) {
    for (int holder = 0; holder < 4; ++holder) {
      const auto pending = constant_term<Max>(mesh, mesh.rank() == holder ? NAN : 1.0F);
      CHECK(std::isnan(to_vector(pending)[0]));
    }
  });
}

TEST_CASE("replicas get the same bits although their groups lie differently on the hosts") {
  // One group is on a single host. By its own hosts, the other would compute 1 + (1e8 - 1e8).
  const OnCluster cluster({"aaaabb"});
  support::on_mesh<Plane>({2, 3}, [](const Plane& mesh) {
    const float terms[] = {1, 1e8F, -1e8F};
    const View term{&terms[mesh.coordinate(support::tp{})], LocalShape<1>{}};
    const auto check_same = [&](float sum) {
      const auto sums = to_vector(from_local<S0, S0>(mesh, Shape<6>{}, View{&sum, LocalShape<1>{}}));
      CHECK(sums == std::vector<float>(6, sums[0]));
    };
    check_same(to_vector(from_local<R, Partial<>>(mesh, Shape<1>{}, term))[0]);
    check_same(to_vector(from_local<Partial<>>(submesh<support::tp>(mesh), Shape<1>{}, term))[0]);
  });
}

TEST_CASE("a started collective finishes on its peers before its rank waits for it") {
  for (const char* hosts : {"aaaaaa", "abbbbb"}) {
    const OnCluster cluster({hosts});
    support::on_mesh<Line>({3}, [](const Line& mesh) {
      const Matrix shape{700, 500};
      auto started = start_redistribute<R>(term_of(mesh, shape));
      // Rank 0 comes to its wait only after rank 1 has been through its own.
      if (mesh.rank() == 0) MPI_Recv(nullptr, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      const auto whole = started.wait();
      if (mesh.rank() == 1) MPI_Send(nullptr, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
      CHECK((support::piece(whole) == support::piece(tabulate<R>(mesh, shape, ramp))));
    });
  }
}

TEST_CASE("large sources are right whether they lie in the shared heap or in a program's own memory") {
  for (const char* hosts : {"aaaaaa", "aabaab"}) {
    for (const Index ranks : {2, 3, 5}) {
      const OnCluster cluster({hosts});
      support::on_mesh<Line>({ranks}, [](const Line& mesh) {
        const Matrix shape{613, 541};
        for (const int borrower : {-1, 0, 1}) {
          std::vector<float> memory;
          const auto on_borrower = [&]<class P>(const Tensor<float, Matrix, Line, P>& x) {
            memory = support::piece(x);
            const auto borrowed = borrow<P>(mesh, shape, View{memory.data(), x.local().shape()});
            const auto owned = from_local<P>(mesh, shape, x.local());
            const auto& chosen = mesh.rank() == borrower ? borrowed : owned;
            // Both ways to make it have one lineage.
            array_of(chosen)->lineage = array_of(x)->lineage;
            return chosen;
          };
          const auto columns = support::piece(tabulate<S1>(mesh, shape, ramp));
          const auto whole = support::piece(tabulate<R>(mesh, shape, ramp));
          const auto rows = on_borrower(tabulate<S0>(mesh, shape, ramp));
          CHECK(support::piece(redistribute<S1>(rows)) == columns);
          CHECK(support::piece(redistribute<R>(rows)) == whole);
          const auto terms = on_borrower(term_of(mesh, shape));
          CHECK(support::piece(redistribute<S1>(terms)) == columns);
          CHECK(support::piece(redistribute<R>(terms)) == whole);
        }
      });
    }
  }
}

TEST_CASE("a peer's heap is read in place, also after it has grown") {
  support::on_mesh<Line>({2}, [](const Line& mesh) {
    for (const Index rows : {100, 40000, 100}) {
      const auto x = tabulate<S0>(mesh, Matrix{rows, 1000}, ramp);
      std::ifstream maps("/proc/self/maps");
      const std::string mapped(std::istreambuf_iterator<char>(maps), {});
      CHECK(support::mentions(mapped, "memfd:typeshard"));
      const auto y = redistribute<S1>(x);
      CHECK(std::ranges::equal(y.local(), tabulate<S1>(mesh, x.shape(), ramp).local()));
    }
  });
}

TEST_CASE("across hosts, a halo comes from the neighbours alone") {
  const OnCluster cluster({"abcdef"});
  support::on_mesh<Line>({6}, [](const Line& mesh) {
    const auto x = tabulate<S0>(mesh, Matrix{12, 5}, ramp);
    support::take_mpi_calls();
    with_halo<0>(x, 1, 2, Boundary::periodic);
    std::vector<long long> received;
    for (const support::MpiCall& call : support::take_mpi_calls()) received.push_back(call.bytes_received);
    std::ranges::sort(received);
    CHECK(received == std::vector<long long>{20, 40});
  });
}
