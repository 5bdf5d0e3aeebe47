// Trace events for launches, their failures, and operations' results.
#pragma once

#include <string>

#include "typeshard/core/trace.hpp"
#include "typeshard/runtime/array.hpp"

namespace typeshard::detail {

// The trace span of one rank's launch, on the thread that runs it. Launch 0 means that tracing is off.
class TracedRank {
 public:
  TYPESHARD_COLD TracedRank(Index launch, int rank, const Grid& grid, const CallSite& site) : before_(current_track) {
    current_track = {};
    if (launch == 0) return;
    const Coordinate at = coordinate_of(grid.layout.size, grid.layout.axes, rank);
    std::string place;
    for (int a = 0; a < grid.layout.axes; ++a) append(place, {", ", grid.names.at[a], " ", at.at[a]});
    enter_track({launch, rank}, place.c_str());
    if (rank == 0) {
      trace_event('M', "__metadata", "process_name",
                  json_member("name", {site.operation, " at ", site.where.file, ":", site.where.line}).c_str());
    }
    begin_span("launch", site.operation, site.where);
  }
  TracedRank(const TracedRank&) = delete;
  TracedRank& operator=(const TracedRank&) = delete;

  TYPESHARD_COLD ~TracedRank() {
    end_span();
    flush_trace();
    current_track = before_;
  }

 private:
  Track before_;
};

TYPESHARD_COLD inline void trace_failure(const std::string& message) {
  if (trace_event('i', "failure", "failure", json_member("message", {message}).c_str())) TraceFile::flush();
}

TYPESHARD_COLD inline void end_with_result(Traced& traced, const TensorImpl* y) {
  if (y == nullptr) return;
  traced.end_with(
      join({json_member("result", {describe(y->layout, y->mesh.names())}), ",\"local_bytes\":", y->bytes()}));
}

// Ends an operation's span, and records its result's layout and size.
inline void trace_result(Traced& traced, const TensorImpl* y) {
  if (traced.is_open()) end_with_result(traced, y);
}

}  // namespace typeshard::detail
