// What a program does with its GPUs: its own kernels, errors found on the device, graphs, and moves to the CPU.
#include <cstdint>

#include "cuda/support.hpp"

namespace {

using namespace typeshard;
using namespace support;

__global__ void triple(float* out, const float* x) { out[threadIdx.x] = 3 * x[threadIdx.x]; }

void launch_triple(cudaStream_t stream, Index count, float* out, const float* x) {
  cudaLaunchConfig_t config{};
  config.gridDim = 1;
  config.blockDim = static_cast<unsigned>(count);
  config.stream = stream;
  CHECK(cudaLaunchKernelEx(&config, triple, out, x) == cudaSuccess);
}

struct Triple {
  static constexpr Signature signature{"ij->ij"};
  static void kernel(auto out, auto x) { launch_triple(cuda_stream(out), x.size(), out.data(), x.data()); }
};

auto ids(const Line& mesh, Index id) {
  return tabulate<R>(mesh, Shape<2>{}, [=](Index i) { return i == 1 ? id : 0; });
}

TEST_CASE("users' kernels run in order with ours, on the stream of a mesh or a piece") {
  on_mesh<Line>({2}, [](Line mesh) {
    const auto x = counting<S0>(mesh, 4, 3) + 1;
    CHECK(to_vector(apply_op(Triple{}, x) - 3) == counted(12, 0, 3));
    launch_triple(cuda_stream(mesh), 6, x.mutable_local().data(), x.local().data());
    CHECK(to_vector(x) == counted(12, 3, 3));
  });
}

TEST_CASE("an error found on the device surfaces at the next wait, once, and names the call that caused it") {
  on_mesh<Line>({1}, [](Line mesh) {
    const auto table = counting<R>(mesh, 5, 2);
    const int line = __LINE__ + 1;
    const auto rows = embedding(table, ids(mesh, 7));
    embedding(table, ids(mesh, 9));
    const std::string message = error_of([&] { to_vector(table); });
    for (const std::string& part : {std::string("given 7"), "program_test.cpp:" + std::to_string(line)}) {
      CHECK_MESSAGE(mentions(message, part), message);
    }
    CHECK(to_vector(table) == counted(10));
    ids(mesh, 1) / ids(mesh, 1);
    CHECK(mentions(error_of([&] { synchronize(mesh); }), "divided by zero"));
  });
}

TEST_CASE("an error that nothing waited for ends the launch") {
  const auto run = [] { launch<Line>({2}, [](Line mesh) { embedding(counting<R>(mesh, 5, 2), ids(mesh, -1)); }); };
  CHECK(mentions(error_of(run), "given -1"));
}

TEST_CASE("an overlapped collective reads what came before it, and what follows waits for it") {
  on_mesh<Plane>({2, 2}, [](Plane mesh) {
    auto x = counting<S0, S1>(mesh, 5, 7) * 2;
    auto across = start_redistribute<tp, R>(x);
    auto down = start_redistribute<dp, R>(x);
    auto padded = start_redistribute<P, R>(x);
    redistribute_into(x, counting<S0, S1>(mesh, 5, 7, 100));
    CHECK(to_vector(down.wait() + 1) == counted(35, 1, 2));
    CHECK(to_vector(across.wait()) == counted(35, 0, 2));
    CHECK(to_vector(padded.wait()) == counted(35, 0, 2));
    CHECK(to_vector(x) == counted(35, 100));
  });
}

TEST_CASE("a graph replays a step, with its collectives, on new inputs") {
  on_mesh<Line>({3}, [](Line mesh) {
    const auto x = counting<S0>(mesh, 5, 4);
    const auto w1 = counting<S0>(mesh, 7, 4, -9);
    const auto w2 = counting<S1>(mesh, 2, 7, -5);
    const auto step = [&] {
      auto gathering = start_redistribute<R>(x);
      const auto doubled = w1 * 2;
      return redistribute<R>(linear(relu(linear(gathering.wait(), doubled)), w2));
    };
    decltype(step()) y;
    const Traffic before = mesh.traffic();
    const CudaGraph graph(mesh, [&] { y = step(); });
    CHECK(mesh.traffic().collectives == before.collectives);
    for (const float first : {1.0F, -7.0F}) {
      redistribute_into(x, counting<S0>(mesh, 5, 4, first));
      const Index start = mesh.traffic().collectives;
      const Floats expected = to_vector(step());
      const Index each = mesh.traffic().collectives - start;
      // This would be given a temporary of the step, if the graph had let go of it.
      const auto bystander = counting<R>(mesh, 5, 4);
      graph.replay();
      CHECK(mesh.traffic().collectives == start + 2 * each);
      CHECK(to_vector(y) == expected);
      CHECK(to_vector(bystander) == counted(20));
    }
  });
}

TEST_CASE("a graph's results outlive it, and its errors surface after a replay") {
  on_mesh<Line>({1}, [](Line mesh) {
    const auto table = counting<R>(mesh, 5, 2);
    const auto tokens = ids(mesh, 8);
    decltype(embedding(table, tokens)) rows;
    const Index in_use = mesh.memory().bytes_in_use;
    {
      const CudaGraph graph(mesh, [&] { rows = embedding(table, tokens); });
      synchronize(mesh);
      graph.replay();
      CHECK(mentions(error_of([&] { synchronize(mesh); }), "given 8"));
      redistribute_into(tokens, ids(mesh, 4));
      graph.replay();
    }
    CHECK((to_vector(rows) == Floats{0, 1, 8, 9}));
    rows = {};
    CHECK(mesh.memory().bytes_in_use == in_use);
  });
}

TEST_CASE("a step that a graph cannot hold is refused, and the mesh stays usable") {
  on_mesh<Line>({2}, [](Line mesh) {
    auto x = counting<S0>(mesh, 4, 2);
    const auto refusal = [&](auto step) { return error_of([&] { CudaGraph(mesh, step); }); };
    CHECK(mentions(refusal([&] { to_vector(x); }), "being captured cannot wait"));
    CHECK(mentions(refusal([&] { counting<R>(mesh, 1, 1); }), "being captured cannot copy from the host"));
    CHECK(mentions(refusal([&] { CudaGraph(mesh, [] {}); }), "cannot capture another"));
    CHECK(mentions(refusal([&] {
                     const auto pending = start_redistribute<R>(x);
                     synchronize(mesh);
                   }),
                   "being captured"));
    auto old = x + 1;
    CHECK(mentions(refusal([&] { old = old + 1; }), "a replay would still read"));
    CHECK(to_vector(start_redistribute<R>(x).wait()) == counted(8));
  });
}

TEST_CASE("tensors move between a mesh of GPUs and the same ranks as CPUs") {
  on_mesh<Plane>({2, 2}, [](Plane mesh) {
    const auto host = to_cpu(counting<S0, S1>(mesh, 3, 5) + 1);
    static_assert(std::same_as<decltype(host), const Tensor<float, Sides, Mesh<Cpu, dp, tp>, S0, S1>>);
    CHECK(host.mesh() == cpu_mesh(mesh));
    CHECK(host.local()(0, 0) == static_cast<float>(1 + 5 * host.offset<0>() + host.offset<1>()));
    CHECK(to_vector(to_cuda(redistribute<S1, R>(host * 2), mesh) - 2) == counted(15, 0, 2));
    CHECK((to_vector(to_cuda(sum<1>(host), mesh)) == Floats{15, 40, 65}));

    const auto along_tp = submesh<tp>(mesh);
    CHECK(to_vector(to_cuda(counting<S0>(cpu_mesh(along_tp), 3, 2), along_tp)) == counted(6));
    const auto other = refactor<dp, tp>(mesh, {4, 1});
    CHECK(mentions(error_of([&] { to_cuda(host, other); }), "other mesh"));
  });
}

TEST_CASE("a checked launch compares replicas that lie on GPUs") {
  const auto body = [](Line mesh) { counting<R>(mesh, 2, 2, static_cast<float>(mesh.rank())); };
  CHECK(mentions(error_of([&] { launch<Line>({2}, body, {.check = true}); }), "replicated data"));
}

TEST_CASE("ranks that disagree, fail or leave release the others with a message") {
  const auto failure = [](auto body) { return error_of([&] { launch<Line>({3}, body); }); };
  const std::string disagreement =
      failure([](Line mesh) { to_vector(counting<S0>(mesh, mesh.rank() == 1 ? 9 : 6, 2)); });
  for (const char* part : {"ranks disagree", "to_vector", "float[9, 2]"}) CHECK(mentions(disagreement, part));
  CHECK(mentions(failure([](Line mesh) {
                   if (mesh.rank() != 1) to_vector(counting<S0>(mesh, 6, 2));
                 }),
                 "returned without making the call"));
  CHECK(failure([](Line mesh) {
          const auto x = counting<S0>(mesh, 6, 2);
          const auto pending = start_redistribute<R>(x);
          if (mesh.rank() == 2) throw Error("the first failure");
          for (;;) to_vector(x);
        }) == "the first failure");
}

}  // namespace
