// Saves that are killed, or that meet a full disk. Part of checkpoint_test.cpp.
#pragma once

#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <random>
#include <thread>

#include "train/saving.hpp"

namespace fault_cases {

// How many more writes and flushes of this process succeed before the disk is full; negative for all of them.
inline std::atomic<long> room{-1};
inline std::atomic<bool> stays_full{false};

inline bool is_full() {
  if (room < 0 && !stays_full) return false;
  const long left = room--;
  if (left > 0 || (left < 0 && !stays_full)) return false;
  errno = ENOSPC;
  return true;
}

}  // namespace fault_cases

// These take the place of the C library's, for this test program. Flushing would be slow, and matters only to a
// loss of power.
// NOLINTBEGIN(misc-definitions-in-headers, readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t pwrite(int file, const void* data, size_t bytes, off_t position) {
  return fault_cases::is_full() ? -1 : syscall(SYS_pwrite64, file, data, bytes, position);
}
extern "C" int fsync(int /*file*/) { return fault_cases::is_full() ? -1 : 0; }
// NOLINTEND(misc-definitions-in-headers, readability-inconsistent-declaration-parameter-name)

namespace fault_cases {

using namespace stock;

// Every bit of it follows from the step.
inline Run run_at(const Plane& mesh, Index step) {
  Model model;
  model.add("a", laid_out(mesh, DType::f32, pattern({4, 9}, step), {shard(0), shard(1)}));
  model.add("b", laid_out(mesh, DType::bf16, pattern({50}, step), {{}, shard(0)}));
  return {mesh, model, 1 + step % 3};
}

// Returns the step that the folder holds, whole.
inline Index saved_step(const Plane& mesh, const fs::path& folder) {
  Run run = run_at(mesh, 0);
  const Index step = Checkpoint(mesh, folder).load(run.model, run.optimizer).step;
  CHECK(run.state() == run_at(mesh, step).state());
  return step;
}

inline void save_step(const Plane& mesh, const fs::path& folder, Index step) {
  Run run = run_at(mesh, step);
  Checkpoint(mesh, folder).save(run.model, run.optimizer, {step});
}

TEST_CASE("a disk that fills at any write fails the save on all ranks, and leaves a whole checkpoint") {
  in_folder({1, 2}, [](const Plane& mesh, const fs::path& folder) {
    save_step(mesh, folder, 0);
    for (const bool lasts : {false, true}) {
      Index failures = 0;
      for (Index step = saved_step(mesh, folder), writes = 0;; ++writes) {
        // Under mpirun, only the last process has the fault in the first round.
        on_first(mesh, [] {});
        if (mesh.rank() == (lasts ? 0 : 1)) {
          room = writes;
          stays_full = lasts;
        }
        on_first(mesh, [] {});
        const std::string message = error_of([&] { save_step(mesh, folder, step + 1); });
        on_first(mesh, [] {});
        stays_full = false;
        room = -1;
        const Index found = saved_step(mesh, folder);
        if (message == "(no error)") {
          CHECK(found == step + 1);
          break;
        }
        ++failures;
        CHECK_MESSAGE(mentions(message, "No space left on device"), message);
        // Only the flush that follows the rename can fail with the new one in place.
        CHECK((found == step || (found == step + 1 && mentions(message, folder.string() + ": "))));
        if (found == step && !lasts) CHECK(names_in(folder).size() == 3);
        // Every round starts from a folder without leftovers.
        on_first(mesh, [] {});
        step = found + 2;
        save_step(mesh, folder, step);
        CHECK(names_in(folder).size() == 3);
      }
      CHECK(failures > 8);
    }
  });
}

// Saves for ever, and tells the pipe of each step that is safe.
[[noreturn]] inline void keep_saving(const fs::path& folder, Index first, int pipe) {
  try {
    launch<Plane>({1, 2}, [&](const Plane& mesh) {
      for (Index step = first;; ++step) {
        save_step(mesh, folder, step);
        if (mesh.rank() == 0 && write(pipe, &step, sizeof step) < 0) _exit(1);
      }
    });
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
  _exit(1);
}

TEST_CASE("100 kills at random moments of a save lose nothing") {
  // A process of an MPI job must not fork.
  if (run_on_processes != nullptr) return;
  using Clock = std::chrono::steady_clock;
  const io_fixtures::ScratchFolder scratch;
  const fs::path folder = scratch.path();
  std::mt19937 random(6);
  Index step = 0;
  // Only a kill that leaves the journal behind counts, since that one fell inside a save.
  int kills = 0;
  for (int tries = 0; kills < 100 && tries < 1000; ++tries) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    const auto start = Clock::now();
    const pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
      close(ends[0]);
      keep_saving(folder, step + 1, ends[1]);
    }
    close(ends[1]);
    Index safe = 0;
    const bool has_saved = read(ends[0], &safe, sizeof safe) > 0;
    std::this_thread::sleep_for((Clock::now() - start) * (random() % 1000) / 1000);
    kill(child, SIGKILL);
    int status = 0;
    waitpid(child, &status, 0);
    while (read(ends[0], &safe, sizeof safe) > 0) {
    }
    close(ends[0]);
    REQUIRE((has_saved && WIFSIGNALED(status)));
    kills += fs::exists(folder / ".typeshard-saving") ? 1 : 0;
    launch<Plane>({1, 1}, [&](const Plane& mesh) { step = saved_step(mesh, folder); });
    CHECK((step == safe || step == safe + 1));
  }
  CHECK(kills == 100);
  launch<Plane>({1, 1}, [&](const Plane& mesh) { save_step(mesh, folder, step); });
  CHECK(names_in(folder).size() == 3);
}

}  // namespace fault_cases
