// The notices by which ranks learn why a peer keeps them waiting. A collective that goes well sends none.
#pragma once

#include <cstdint>
#include <cstring>
#include <list>
#include <string>

#include "typeshard/comm/mpi/api.hpp"
#include "typeshard/core/hash.hpp"

namespace typeshard::detail::mpi {

// How many signals one rank has sent to another, through shared memory and through MPI.
struct Signals {
  Digest shared = 0;
  Digest network = 0;

  bool cover(const Signals& needed) const { return shared >= needed.shared && network >= needed.network; }
};

struct Notice {
  enum class Kind : std::int32_t {
    probe,     // the sender needs `signals` from the receiver, and `origin` waits for the sender, `hops` ranks back
    question,  // what is the receiver doing?
    answer,    // the text says what
    status,    // the launch has failed, as the text says
    farewell,  // the sender's last message: it has sent the receiver `signals` in all
  };

  Kind kind = Kind::probe;
  std::int32_t origin = 0;
  Index hops = 0;
  // Which of its waits the rank that asked was in.
  Digest wait = 0;
  Signals signals{};
};

struct Letter {
  int sender = 0;
  Notice notice;
  std::string text;
};

// Never blocks. Notices from one rank arrive in the order sent.
class Mailbox {
 public:
  explicit Mailbox(MPI_Comm comm) : comm_(comm) {}

  TYPESHARD_COLD void send(int rank, const Notice& notice, const std::string& text = {}) {
    Outgoing& out = outgoing_.emplace_back();
    out.bytes.assign(reinterpret_cast<const char*>(&notice), sizeof notice).append(text);
    check(MPI_Isend(out.bytes.data(), static_cast<int>(out.bytes.size()), MPI_BYTE, rank, notice_tag, comm_,
                    &out.request),
          "MPI_Isend");
  }

  // Also lets MPI advance the program's own messages, which a peer may be blocked on.
  TYPESHARD_COLD bool receive(Letter& letter) {
    int found = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, notice_tag, comm_, &found, &status), "MPI_Iprobe");
    if (found == 0) return false;
    int count = 0;
    check(MPI_Get_count(&status, MPI_BYTE, &count), "MPI_Get_count");
    letter.sender = status.MPI_SOURCE;
    letter.text.resize(to_size(count));
    check(MPI_Recv(letter.text.data(), count, MPI_BYTE, letter.sender, notice_tag, comm_, MPI_STATUS_IGNORE),
          "MPI_Recv");
    std::memcpy(static_cast<void*>(&letter.notice), letter.text.data(), sizeof letter.notice);
    letter.text.erase(0, sizeof letter.notice);
    return true;
  }

  // Returns whether everything has gone out.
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
