// Plants faults, each in a process of its own, and shows that the doubles catch them.
#include <nccl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <functional>
#include <thread>

#include "cuda/pretend.hpp"

namespace {

using namespace typeshard;
using namespace support;
using doubles::Fault;

// What the process printed, and how it ended.
std::string outcome_of(int gpus, Fault fault, const std::function<void()>& action) {
  int ends[2];
  REQUIRE(pipe(ends) == 0);
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    dup2(ends[1], STDERR_FILENO);
    for (const int number : {SIGABRT, SIGSEGV}) std::signal(number, SIG_DFL);
    alarm(60);
    doubles::settings().gpus = gpus;
    doubles::settings().fault = fault;
    action();
    _exit(0);
  }
  close(ends[1]);
  std::string text;
  for (char letter = 0; read(ends[0], &letter, 1) == 1;) text += letter;
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV) return "a segmentation fault";
  return status == 0 ? text + "all is well" : text;
}

void verify(bool is_right) {
  if (is_right) return;
  std::fputs("a wrong result", stderr);
  _exit(1);
}

// The program is right as it is, and is caught once the library seems to have the fault.
template <class F>
void plant(Fault fault, int gpus, Index ranks, const char* symptom, F body) {
  const auto program = [&] { launch<Line>({ranks}, body); };
  CHECK(outcome_of(gpus, Fault::none, program) == "all is well");
  const std::string outcome = outcome_of(gpus, fault, program);
  CHECK_MESSAGE(mentions(outcome, symptom), outcome);
}

// `body` has the fault itself. It gets a stream, and 16 floats on the device.
template <class F>
void misuse(const char* symptom, F body) {
  const std::string outcome = outcome_of(1, Fault::none, [&] {
    launch<Line>({1}, [&](Line mesh) { body(cuda_stream(mesh), counting<R>(mesh, 4, 4).mutable_local().data()); });
  });
  CHECK_MESSAGE(mentions(outcome, symptom), outcome);
}

// Calls `body(rank, first, second, stream, memory)` on two GPUs that have two communicators.
template <class F>
void misuse_nccl(const char* symptom, F body) {
  const std::string outcome = outcome_of(2, Fault::none, [&] {
    ncclUniqueId ids[2];
    for (ncclUniqueId& id : ids) ncclGetUniqueId(&id);
    launch<Line>({2}, [&](Line mesh) {
      ncclComm_t comms[2];
      for (int i = 0; i < 2; ++i) ncclCommInitRank(&comms[i], 2, ids[i], mesh.rank());
      body(mesh.rank(), comms[0], comms[1], cuda_stream(mesh), counting<R>(mesh, 4, 4).mutable_local().data());
    });
  });
  CHECK_MESSAGE(mentions(outcome, symptom), outcome);
}

__global__ void write_at(float* data, int at) { data[at] = 0; }
__global__ void copy_vector(float* data) { reinterpret_cast<uint4*>(data + 1)[0] = uint4{}; }
__global__ void diverge() {
  if (threadIdx.x == 1) __syncthreads();
}

template <class... Parameters>
void run(cudaStream_t stream, void (*kernel)(Parameters...), Parameters... arguments) {
  detail::gpu::run_blocks(stream, kernel, 1, 4, arguments...);
}

TEST_CASE("a missing event gives a wrong result") {
  const auto body = [](Line mesh) {
    const auto x = counting<S0>(mesh, 4, 4);
    // Leaves blocks in the pool, so that the fault is not caught as a use before allocation.
    to_vector(redistribute<R>(x + 7) + 7);
    verify(to_vector(start_redistribute<R>(x + 1).wait()) == counted(16, 1));
  };
  plant(Fault::no_event_waits, 2, 2, "a wrong result", body);
  plant(Fault::no_event_waits, 1, 2, "the CUDA doubles refuse", body);
}

TEST_CASE("a missing barrier gives a wrong result") {
  plant(Fault::no_barriers, 1, 1, "a wrong result",
        [](Line mesh) { verify(to_vector(sum<1>(counting<R>(mesh, 2, 16))) == Floats{120, 376}); });
}

TEST_CASE("row-major arguments to cuBLASLt, and sums split in 16 bits, are caught") {
  plant(Fault::no_transpose, 1, 1, "column-major shapes",
        [](Line mesh) { linear(counting<R>(mesh, 2, 3), counting<R>(mesh, 4, 3)); });
  plant(Fault::no_reduction_mask, 1, 1, "a wrong result", [](Line mesh) {
    const auto x = tabulate<R>(mesh, Shape<1, 96>{}, [](Index, Index j) { return bf16(j == 0 ? 16 : j % 32 == 0); });
    verify(static_cast<float>(to_vector(linear(x, x))[0]) == 258);
  });
}

TEST_CASE("a count that the two ends disagree on is caught") {
  plant(Fault::short_receives, 2, 2, "members disagree", [](Line mesh) { to_vector(counting<S0>(mesh, 3, 4)); });
}

TEST_CASE("misused memory is caught") {
  misuse("all is well", [](cudaStream_t stream, float* data) { run(stream, write_at, data, 15); });
  misuse("a segmentation fault", [](cudaStream_t, const volatile float* data) { verify(*data == 0); });
  misuse("past the end", [](cudaStream_t stream, float* data) { run(stream, write_at, data, 16); });
  misuse("misaligned", [](cudaStream_t stream, float* data) { run(stream, copy_vector, data); });
  misuse("only some threads", [](cudaStream_t stream, float*) { run(stream, diverge); });
  misuse("given host memory", [](cudaStream_t stream, float*) {
    static float host = 0;
    run(stream, write_at, &host, 0);
  });
  misuse("before its allocation", [](cudaStream_t stream, float*) {
    void* data = nullptr;
    const auto other = detail::gpu::make_stream();
    cudaMallocAsync(&data, 4, stream);
    cudaMemsetAsync(data, 0, 4, other.get());
  });
}

TEST_CASE("collectives that do not match, overlap or have no order are caught") {
  misuse_nccl("members disagree", [](int rank, ncclComm_t comm, ncclComm_t, cudaStream_t stream, float* data) {
    ncclAllReduce(data, data, 4, ncclFloat32, rank == 0 ? ncclSum : ncclMax, comm, stream);
  });
  misuse_nccl("buffers overlap", [](int, ncclComm_t comm, ncclComm_t, cudaStream_t stream, float* data) {
    ncclAllGather(data, data, 4, ncclFloat32, comm, stream);
  });
  misuse_nccl("not ordered", [](int, ncclComm_t first, ncclComm_t second, cudaStream_t stream, float* data) {
    static thread_local const auto other = detail::gpu::make_stream();
    ncclAllReduce(data, data, 4, ncclFloat32, ncclSum, first, stream);
    ncclAllReduce(data + 4, data + 4, 4, ncclFloat32, ncclSum, second, other.get());
  });
}

}  // namespace
