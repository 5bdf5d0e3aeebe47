// The file that TYPESHARD_TRACE names: a JSON array of events, which is complete after every write.
#pragma once

// The clocks come with <mutex>.
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>

#include "typeshard/core/error.hpp"

namespace typeshard::detail {

// The only state that an operation reads when tracing is off. The first traced launch sets it, and nothing clears it.
inline std::atomic<bool> has_traced{false};

inline bool is_tracing() { return __builtin_expect(has_traced.load(std::memory_order_relaxed), false); }

// One per process, not per launch, so that all of a program's launches go into one trace.
class TraceFile {
 public:
  // Hooks that let several processes write one file. Both set errno when they fail.
  struct Sharing {
    // Returns the file, locked. The first process to open it truncates it; the others read their time `origin` from
    // it. Each gets a distinct `writer_index`.
    std::FILE* (*open)(const char* path, Index& origin, Index& writer_index);
    bool (*lock)(std::FILE* file, bool acquire);
  };

  static inline Sharing sharing{};
  // Viewers run out of memory not far beyond this.
  static inline Index max_bytes = Index{1} << 30;
  // The start of the file. The time origin follows it, in nanoseconds since 1970.
  static constexpr const char* opening = R"([{"ph":"M","pid":1,"name":"clock","args":{"origin":)";

  // Never destroyed, since a rank may still run while the program exits.
  TYPESHARD_COLD static TraceFile& instance() {
    static auto* const file = new TraceFile;
    return *file;
  }

  // Opens the file, unless an earlier launch did. Returns an id for the launch that is unique in the file, or 0 if
  // TYPESHARD_TRACE is not set.
  TYPESHARD_COLD static Index register_launch() {
    const char* path = std::getenv("TYPESHARD_TRACE");
    if (path == nullptr || *path == '\0') return 0;
    TraceFile& self = instance();
    const std::lock_guard lock(self.mutex_);
    if (std::strcmp(self.path_.c_str(), path) != 0) self.open(path);
    if (!has_traced.exchange(true)) std::atexit(flush);
    return ++self.launches_;
  }

  // `fields` are the event's other members, each after a comma.
  TYPESHARD_COLD static void add(char phase, Index process, Index thread, const std::string& fields) {
    TraceFile& self = instance();
    const Index now = nanoseconds<std::chrono::steady_clock>();
    const long long time = max(now + self.shift_.load(), 0);
    char start[128];
    std::snprintf(start, sizeof start, ",\n{\"ph\":\"%c\",\"pid\":%lld,\"tid\":%lld,\"ts\":%lld.%03lld", phase,
                  static_cast<long long>(process), static_cast<long long>(thread), time / 1000, time % 1000);
    const std::lock_guard lock(self.mutex_);
    append(self.pending_, {start, fields, "}"});
    if (self.pending_.size() >= block_bytes || now - self.written_at_ >= nanoseconds_between_writes) self.write();
  }

  TYPESHARD_COLD static void flush() {
    TraceFile& self = instance();
    const std::lock_guard lock(self.mutex_);
    self.write();
  }

 private:
  static constexpr std::size_t block_bytes = 1 << 16;
  static constexpr Index nanoseconds_between_writes = 50'000'000;
  static constexpr Index launches_per_writer = 100'000;

  template <class Clock>
  static Index nanoseconds() {
    return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
  }

  TYPESHARD_COLD void open(const char* path) {
    write();
    close();
    path_.clear();
    // Hosts agree only on the time of day, and only the steady clock never goes back.
    Index origin = nanoseconds<std::chrono::system_clock>();
    const Index steady_to_system = origin - nanoseconds<std::chrono::steady_clock>();
    Index writer_index = 0;
    file_ = sharing.open != nullptr ? sharing.open(path, origin, writer_index) : std::fopen(path, "w+");
    if (file_ == nullptr || std::fseek(file_, 0, SEEK_END) != 0 ||
        !finish(std::ftell(file_) == 0 ? join({opening, origin, "}}\n]"}).c_str() : "")) {
      const char* cause = std::strerror(errno);
      close();
      fail({"TYPESHARD_TRACE names \"", path, "\", which cannot be written: ", cause});
    }
    append(path_, {path});
    shift_ = steady_to_system - origin;
    launches_ = 1 + writer_index * launches_per_writer;
  }

  // A failed write ends the trace, but not the run.
  TYPESHARD_COLD void write() {
    if (file_ != nullptr && !pending_.empty()) {
      append(pending_, {"\n]"});
      errno = EFBIG;
      if (!lock_file(true) || std::fseek(file_, -2, SEEK_END) != 0 || std::ftell(file_) >= max_bytes ||
          !finish(pending_.c_str())) {
        std::fprintf(stderr, "typeshard: the trace in %s ends here, and the run goes on: %s\n", path_.c_str(),
                     std::strerror(errno));
        close();
      }
    }
    pending_.clear();
    written_at_ = nanoseconds<std::chrono::steady_clock>();
  }

  bool lock_file(bool acquire) { return sharing.lock == nullptr || sharing.lock(file_, acquire); }
  bool finish(const char* text) { return std::fputs(text, file_) >= 0 && std::fflush(file_) == 0 && lock_file(false); }

  void close() {
    if (file_ != nullptr) std::fclose(file_);
    file_ = nullptr;
  }

  // Added to the steady clock's time to give the trace's.
  std::atomic<Index> shift_{0};
  std::mutex mutex_;
  std::string path_;
  std::FILE* file_ = nullptr;
  std::string pending_;
  Index written_at_ = 0;
  Index launches_ = 0;
};

}  // namespace typeshard::detail
