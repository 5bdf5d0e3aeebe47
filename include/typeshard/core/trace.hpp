// Spans of a thread's time, as events of the Chrome trace format. Without a trace, a span is one branch.
#pragma once

#include <string>

#include "typeshard/core/error.hpp"
#include "typeshard/core/text.hpp"
#include "typeshard/core/trace_file.hpp"

namespace typeshard::detail {

// A row in the trace viewer, which shows each launch as a process. Launch 0 means that the thread is not traced.
struct Track {
  Index launch = 0;
  int rank = 0;
  // True for the background thread that runs the rank's asynchronous collectives.
  bool is_background = false;
};

inline thread_local Track current_track;

// `,"key":"text"`, which is valid JSON whatever bytes the words hold.
TYPESHARD_COLD inline std::string json_member(const char* key, std::initializer_list<Word> words) {
  std::string out = join({",\"", key, "\":\""});
  for (const char c : replace_unprintable(join(words), L"\n\t")) {
    if (c == '"' || c == '\\' || c == '\n' || c == '\t') out += '\\';
    out += c == '\n' ? 'n' : c == '\t' ? 't' : c;
  }
  return out += '"';
}

// `arguments` are JSON members, each after a comma. Returns whether this thread is traced.
TYPESHARD_COLD inline bool trace_event(char phase, const char* category, const char* name, const char* arguments) {
  const Track& track = current_track;
  if (track.launch == 0) return false;
  std::string fields;
  if (name != nullptr) append(fields, {R"(,"cat":")", category, "\"", json_member("name", {name})});
  if (*arguments != '\0') append(fields, {",\"args\":{", arguments + 1, "}"});
  TraceFile::add(phase, track.launch, 2 * Index{track.rank} + (track.is_background ? 2 : 1), fields);
  return true;
}

TYPESHARD_COLD inline bool begin_span(const char* category, const char* name, const SourceLocation& where,
                                      const char* arguments = "") {
  if (current_track.launch == 0) return false;
  return trace_event('B', category, name,
                     join({json_member("source", {where.file, ":", where.line}), arguments}).c_str());
}

TYPESHARD_COLD inline void end_span() { trace_event('E', nullptr, nullptr, ""); }

// Ends a span on scope exit. Begin and end are separate events, so a killed run's trace shows where each rank was.
class Traced {
 public:
  explicit Traced(bool has_begun) : is_open_(has_begun) {}
  Traced(const Traced&) = delete;
  Traced& operator=(const Traced&) = delete;
  ~Traced() {
    if (is_open()) end_span();
  }

  bool is_open() const { return __builtin_expect(is_open_, false); }

  void end_with(const std::string& arguments) {
    is_open_ = false;
    trace_event('E', nullptr, nullptr, arguments.c_str());
  }

 private:
  bool is_open_;
};

inline Traced operation_span(const CallSite& site) {
  return Traced(is_tracing() && begin_span("operation", site.operation, site.where));
}

TYPESHARD_COLD inline bool begin_gradient(const CallSite& forward) {
  return begin_span("backward", join({"gradient of ", forward.operation}).c_str(), forward.where);
}

inline Traced gradient_span(const CallSite& forward) { return Traced(is_tracing() && begin_gradient(forward)); }

// Called before a wait that may never end.
inline void flush_trace() {
  if (is_tracing()) TraceFile::flush();
}

// Assigns this thread to a track, and labels the track with its rank and `detail`.
TYPESHARD_COLD inline void enter_track(const Track& track, const char* detail) {
  current_track = track;
  trace_event('M', "__metadata", "thread_name", json_member("name", {"rank ", track.rank, detail}).c_str());
}

}  // namespace typeshard::detail
