// Processes that make different calls get the error that threads get, on one host and across hosts.
#include <chrono>
#include <string>
#include <thread>

#include "processes.hpp"

namespace {

using namespace typeshard;
using support::error_of;
using support::Line;
using support::mentions;
using support::OnCluster;
using support::Plane;

template <class M>
void gather(const M& mesh, Index count) {
  to_vector(tabulate<Shard<0>>(mesh, Shape<dyn>{count}, [](Index i) { return static_cast<float>(i); }));
}

// Every rank but `exempt` gets from `body` the very message that a launch on threads ends with.
template <class M>
void check_as_on_threads(const support::Sizes& sizes, const char* text, int exempt, void (*body)(const M&)) {
  const std::string expected = error_of([&] { launch<M>(sizes, body); });
  CHECK(mentions(expected, text));
  for (const char* hosts : {"aaaaaa", "aabbcc", "abcdef"}) {
    const OnCluster cluster({hosts});
    support::on_mesh<M>(sizes, [&](const M& mesh) {
      CHECK(error_of([&] { body(mesh); }) == (mesh.rank() == exempt ? "(no error)" : expected));
    });
  }
}

}  // namespace

TEST_CASE("a rank that differs in data that all share, or only its row, is found in a group of any size") {
  for (const Index ranks : {2, 3, 4, 5, 6}) {
    check_as_on_threads<Line>({ranks}, "first differed in tabulate", -1, [](const Line& mesh) {
      const auto last = [&](Index) { return mesh.rank() == mesh.size() - 1 ? 1.0F : 0.0F; };
      to_vector(redistribute<Shard<0>>(tabulate<Replicate>(mesh, Shape<dyn>{8}, last)));
    });
  }
  check_as_on_threads<Plane>({3, 2}, "rank 3 first differed in tabulate", -1, [](const Plane& mesh) {
    const auto rows = [&](Index odd) {
      const auto x =
          tabulate<Shard<0>, Replicate>(mesh, Shape<dyn>{6}, [&](Index i) { return mesh.rank() == odd ? -1 : i; });
      return to_vector(redistribute<Shard<0>, Shard<0>>(x));
    };
    CHECK(rows(-1)[5] == 5);
    rows(3);
  });
}

TEST_CASE("ranks that disagree on a size are told what each called") {
  check_as_on_threads<Line>({5}, "ranks disagree", -1, [](const Line& mesh) {
    gather(mesh, 8);
    gather(mesh, mesh.rank() == 3 ? 400000 : 8);
  });
}

TEST_CASE("ranks that disagree on the collective are told so when they wait for it") {
  check_as_on_threads<Line>({3}, "ranks disagree", -1, [](const Line& mesh) {
    const auto x = zeros<float, Shard<0>>(mesh, Shape<6, 6>{});
    if (mesh.rank() == 0) {
      start_redistribute<Shard<1>>(x).wait();
    } else {
      start_redistribute<Replicate>(x).wait();
    }
  });
}

TEST_CASE("a rank that returns without making the call is named") {
  check_as_on_threads<Line>({2}, "rank 1 returned without making the call", 1, [](const Line& mesh) {
    gather(mesh, 8);
    if (mesh.rank() == 0) gather(mesh, 8);
  });
}

TEST_CASE("ranks that wait for each other in different groups are all named") {
  check_as_on_threads<Plane>({2, 2}, "will never join", -1, [](const Plane& mesh) {
    if (mesh.rank() == 0 || mesh.rank() == 3) {
      gather(submesh<support::tp>(mesh), 8);
    } else {
      gather(submesh<support::dp>(mesh), 8);
    }
  });
}

TEST_CASE("a rank in the collective of an overlapping group is named") {
  for (const char* hosts : {"aaaaaa", "aabbcc", "abcdef"}) {
    const OnCluster cluster({hosts});
    support::on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
      const std::string error = error_of([&] {
        if (mesh.rank() == 1) return gather(submesh<support::tp>(mesh), 8);
        gather(refactor<support::cp>(mesh, {4}), 8);
      });
      CHECK(mentions(error, "will never join"));
      CHECK(mentions(error, "rank 1 called to_vector"));
      CHECK(mentions(error, "all_gather over tp"));
      CHECK(mentions(error, "all_gather over cp"));
    });
  }
}

TEST_CASE("a rank that is only slow is waited for") {
  for (const char* hosts : {"aaaaaa", "aabbcc"}) {
    const OnCluster cluster({hosts});
    support::on_mesh<Plane>({2, 2}, [](const Plane& mesh) {
      // Long enough for the chain of ranks that wait for it to probe each other.
      if (mesh.rank() == 3) std::this_thread::sleep_for(std::chrono::milliseconds(400));
      CHECK(error_of([&] {
              gather(submesh<support::tp>(mesh), 8);
              gather(submesh<support::dp>(mesh), 8);
              gather(refactor<support::cp>(mesh, {4}), 8);
            }) == "(no error)");
    });
  }
}

TEST_CASE("a rank that does not come in time is named, and every rank's later collectives fail too") {
  for (const char* hosts : {"aaaaaa", "abcdef"}) {
    // Setting the mesh up has the same limit.
    MPI_Barrier(MPI_COMM_WORLD);
    const OnCluster cluster({hosts, false, 1.5});
    support::on_mesh<Line>({2}, [](const Line& mesh) {
      if (mesh.rank() == 1) MPI_Recv(nullptr, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      const std::string error = error_of([&] {
        gather(mesh, 8);
        gather(mesh, 8);
      });
      if (mesh.rank() == 0) MPI_Send(nullptr, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
      CHECK(mentions(error, "timed out"));
      CHECK(mentions(error, "rank 0 called to_vector"));
      CHECK(mentions(error, "rank 1 has not arrived"));
      CHECK(error_of([&] { gather(mesh, 8); }) == error);
    });
  }
}

TEST_CASE("neighbours that pass other widths get an error, on one host and across hosts") {
  for (const char* hosts : {"aaaaaa", "abcdef"}) {
    const OnCluster cluster({hosts});
    support::on_mesh<Line>({2}, [](const Line& mesh) {
      const auto x = zeros<float, Shard<0>>(mesh, Shape<8>{});
      CHECK(mentions(error_of([&] { with_halo<0>(x, 1, 1 + mesh.rank(), Boundary::zero); }), "called with_halo"));
    });
  }
}
