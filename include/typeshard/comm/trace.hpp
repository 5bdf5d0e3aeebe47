// Trace spans for collectives, and for waiting on them.
#pragma once

#include <string>

#include "typeshard/comm/transport.hpp"
#include "typeshard/core/trace.hpp"

namespace typeshard::detail {

TYPESHARD_COLD inline bool begin_collective(const Call& call) {
  const Transfer& t = *call.transfer;
  if (current_track.launch == 0 || t.kind == Collective::none) return false;
  // A host-side collective that synchronises or stages data for a device. The device collective's span has the bytes.
  if (call.on_behalf_of != nullptr || t.from.axes == 0) return begin_span("wait", "hosts meet", call.site.where);
  const std::string arguments =
      join({",\"bytes_received\":", bytes_received_by(t), ",\"ranks\":", static_cast<Index>(t.members.size()),
            json_member("over", {describe_axes(t.axes, t.from_names)}),
            json_member("from", {describe(t.from, t.from_names)}),
            json_member("to", {describe_placements(t.to, t.to_names)}), json_member("for", {call.site.operation})});
  return begin_span("collective", name_of(t.kind), call.site.where, arguments.c_str());
}

inline Traced collective_span(const Call& call) { return Traced(is_tracing() && begin_collective(call)); }

// `peer` is -1 if the wait is not for one particular rank.
TYPESHARD_COLD inline bool begin_peer_wait(const Call& call, int peer) {
  return begin_span("wait", peer < 0 ? "wait for peers" : join({"wait for rank ", peer}).c_str(), call.site.where);
}

inline Traced peer_wait_span(const Call& call, int peer) { return Traced(is_tracing() && begin_peer_wait(call, peer)); }

inline Traced started_wait_span(const Call& call) {
  return Traced(is_tracing() && begin_span("wait", "wait for a started collective", call.site.where));
}

}  // namespace typeshard::detail
