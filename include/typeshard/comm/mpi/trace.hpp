// Lets the processes of a job write one trace, with file locks and without a message.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "typeshard/core/trace.hpp"

namespace typeshard::detail::mpi {

// The trace has one process for all the meshes of a job, and a track for each rank of MPI_COMM_WORLD.
inline constexpr Index traced_job = 1;

// Locks are advisory, so these offsets only name locks: one for writing, and one for each live process.
inline constexpr Index writing_byte = 0;
inline constexpr Index first_slot_byte = 1;

// A length of 0 extends to infinity.
inline struct flock byte_lock(int type, Index first, Index length) {
  struct flock lock{};
  lock.l_type = static_cast<short>(type);
  lock.l_whence = SEEK_SET;
  lock.l_start = first;
  lock.l_len = length;
  return lock;
}

TYPESHARD_COLD inline bool lock_trace(std::FILE* file, bool is_taken) {
  auto lock = byte_lock(is_taken ? F_WRLCK : F_UNLCK, writing_byte, 1);
  while (fcntl(fileno(file), F_SETLKW, &lock) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

TYPESHARD_COLD inline bool join_trace(std::FILE* file, Index& origin, Index& slot) {
  // Unbuffered, since a buffer would be stale after another process's write.
  std::setvbuf(file, nullptr, _IONBF, 0);
  auto others = byte_lock(F_WRLCK, first_slot_byte, 0);
  if (!lock_trace(file, true) || fcntl(fileno(file), F_GETLK, &others) != 0) return false;
  if (others.l_type == F_UNLCK) {
    // Only a regular file can be truncated, and no other needs to be.
    if (ftruncate(fileno(file), 0) != 0 && errno != EINVAL) return false;
  } else if (char text[128] = {}; std::fgets(text, sizeof text, file) != nullptr) {
    origin = std::strtoll(text + std::strlen(TraceFile::opening), nullptr, 10);
  }
  for (slot = 0;; ++slot) {
    auto own = byte_lock(F_WRLCK, first_slot_byte + slot, 1);
    if (fcntl(fileno(file), F_SETLK, &own) == 0) return true;
    if (errno != EACCES && errno != EAGAIN) return false;
  }
}

TYPESHARD_COLD inline std::FILE* open_trace(const char* path, Index& origin, Index& slot) {
  const int descriptor = ::open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  std::FILE* file = descriptor < 0 ? nullptr : fdopen(descriptor, "r+");
  if (file == nullptr || join_trace(file, origin, slot)) return file;
  const int cause = errno;
  std::fclose(file);
  errno = cause;
  return nullptr;
}

// Before main, since a process may launch threads before it joins a mesh of processes.
inline const bool shares_trace = (TraceFile::sharing = {open_trace, lock_trace}, true);

inline Index register_job() { return TraceFile::register_launch() != 0 ? traced_job : 0; }

}  // namespace typeshard::detail::mpi
