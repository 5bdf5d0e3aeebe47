// Control messages, by which ranks detect deadlocks and report failures. A healthy collective sends none.
#pragma once

#include <cstdint>
#include <cstring>
#include <list>
#include <string>

#include "typeshard/comm/mpi/api.hpp"
#include "typeshard/core/hash.hpp"

namespace typeshard::detail::mpi {

// How many messages one rank has sent to another, through shared memory and through MPI.
struct MessageCounts {
  Digest shared = 0;
  Digest network = 0;

  bool at_least(const MessageCounts& needed) const { return shared >= needed.shared && network >= needed.network; }
};

struct ControlHeader {
  enum class Kind : std::int32_t {
    probe,  // the sender needs `counts` from the receiver, and `origin` waits for the sender, `hops` ranks back
    status_request,  // asks what the receiver is waiting in
    status_reply,    // the text describes the sender's call
    failure,         // the launch has failed; the text is the error
    leave,           // the sender's last message; `counts` is all that it has sent the receiver
  };

  Kind kind = Kind::probe;
  std::int32_t origin = 0;
  Index hops = 0;
  // The sequence number of the asking rank's wait.
  Digest wait = 0;
  MessageCounts counts{};
};

struct ControlMessage {
  int sender = 0;
  ControlHeader header;
  std::string text;
};

// Never blocks. Messages from one rank arrive in the order sent.
class Mailbox {
 public:
  explicit Mailbox(MPI_Comm comm) : comm_(comm) {}

  TYPESHARD_COLD void send(int rank, const ControlHeader& header, const std::string& text = {}) {
    Outgoing& out = outgoing_.emplace_back();
    out.bytes.assign(reinterpret_cast<const char*>(&header), sizeof header).append(text);
    check(MPI_Isend(out.bytes.data(), static_cast<int>(out.bytes.size()), MPI_BYTE, rank, control_tag, comm_,
                    &out.request),
          "MPI_Isend");
  }

  // Also lets MPI progress the program's own messages, which a peer may be blocked on.
  TYPESHARD_COLD bool receive(ControlMessage& message) {
    int found = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, control_tag, comm_, &found, &status), "MPI_Iprobe");
    if (found == 0) return false;
    int count = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &count), "MPI_Get_count");
    message.sender = status.MPI_SOURCE;
    message.text.resize(to_size(count));
    check(MPI_Recv(message.text.data(), count, MPI_BYTE, message.sender, control_tag, comm_, MPI_STATUS_IGNORE),
          "MPI_Recv");
    std::memcpy(static_cast<void*>(&message.header), message.text.data(), sizeof message.header);
    message.text.erase(0, sizeof message.header);
    return true;
  }

  // Returns whether all sends have completed.
  TYPESHARD_COLD bool flush() {
    outgoing_.remove_if([](Outgoing& out) { return is_complete(&out.request); });
    return outgoing_.empty();
  }

 private:
  struct Outgoing {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  MPI_Comm comm_;
  std::list<Outgoing> outgoing_;
};

}  // namespace typeshard::detail::mpi
