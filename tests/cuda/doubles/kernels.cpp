// Runs a kernel's real body on the host: block after block, with a fibre for each thread that meets a barrier.

// The checked longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include <ucontext.h>

#include <csetjmp>
#include <cub/block/block_reduce.cuh>
#include <set>

#include "machine.hpp"

namespace doubles {
namespace {

struct Fibre {
  static constexpr std::size_t stack_bytes = std::size_t{128} << 10;

  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(stack_bytes);
  std::jmp_buf resume{};
  bool is_started = false;
  bool is_at_barrier = false;
};

std::deque<Fibre> fibres;
std::jmp_buf scheduler;
Fibre* running = nullptr;
const std::function<void()>* body = nullptr;

// Unlike swapcontext, these make no system call.
[[gnu::noinline]] void yield() {
  if (_setjmp(running->resume) == 0) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    (*body)();
    yield();
  }
}

[[gnu::noinline]] void resume(Fibre& fibre) {
  running = &fibre;
  fibre.is_at_barrier = false;
  if (_setjmp(scheduler) != 0) {
    running = nullptr;
    return;
  }
  if (std::exchange(running->is_started, true)) _longjmp(running->resume, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = running->stack.get();
  context.uc_stack.ss_size = Fibre::stack_bytes;
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// Between barriers, each thread runs to the end of its turn before the next starts, which is as unfair as it gets.
void run_block(bool backwards) {
  const unsigned threads = blockDim.x;
  const auto select = [&](unsigned turn) -> Fibre& {
    threadIdx = {backwards ? threads - 1 - turn : turn, 0, 0};
    return fibres[turn];
  };
  resume(select(0));
  if (!fibres[0].is_at_barrier) {
    for (unsigned turn = 1; turn < threads; ++turn) {
      select(turn);
      (*body)();
    }
    return;
  }
  for (;; resume(select(0))) {
    for (unsigned turn = 1; turn < threads; ++turn) {
      resume(select(turn));
      require(fibres[turn].is_at_barrier == fibres[0].is_at_barrier, "only some threads of a block reach a barrier");
    }
    if (!fibres[0].is_at_barrier) return;
  }
}

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  // A race shows in one order of the threads or in the other.
  static bool backwards = false;
  backwards = !backwards;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  body = &thread;
  while (fibres.size() < blockDim.x) fibres.emplace_back();
  for (unsigned y = 0; y < gridDim.y; ++y) {
    for (unsigned x = 0; x < gridDim.x; ++x) {
      blockIdx = {backwards ? gridDim.x - 1 - x : x, y, 0};
      run_block(backwards != (x % 2 == 1));
    }
  }
}

}  // namespace

void require_block_of(unsigned threads) { require(blockDim.x == threads, "CUB was told another size of block"); }

cudaError_t launch_kernel(const cudaLaunchConfig_t& config, const void* kernel, std::function<void()> thread,
                          std::vector<const void*> pointers) {
  Entry entry("kernel");
  // By thread, so that a test does not depend on those before it.
  thread_local std::set<const void*> loaded;
  if (loaded.insert(kernel).second) require_peers_have_launched("loading a kernel");
  await_room(entry, stream_of(config.stream));
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  require(grid.x > 0 && grid.x < (1U << 31U) && grid.y > 0 && grid.y <= 65535 && block.x > 0 && block.x <= 1024,
          "a grid or a block is empty or too large");
  require(grid.z == 1 && block.y == 1 && block.z == 1, "only grids of two dimensions and blocks of one are modelled");
  const int device = stream_of(config.stream).device;
  require(device == current_device(), "a kernel is launched on a stream of another device");
  submit(config.stream, [config, device, thread = std::move(thread), pointers = std::move(pointers)] {
    for (const void* pointer : pointers) {
      if (pointer != nullptr) require_memory(pointer, 0, device);
    }
    run_grid(config, thread);
  });
  return cudaSuccess;
}

}  // namespace doubles

void __syncthreads() {
  using namespace doubles;
  if (settings().fault == Fault::no_barriers) return;
  require(running != nullptr, "only some threads of a block reach a barrier");
  running->is_at_barrier = true;
  yield();
}
