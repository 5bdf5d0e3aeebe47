// NCCL's collectives, sends and receives. None ends before its peers' streams have reached the matching call.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "communicator.hpp"
#include "reductions.hpp"

using namespace doubles;

namespace {

// What passes between us and one peer, in one direction. The two ends must have the same label.
struct Message {
  int peer;
  std::string label;
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  std::size_t bytes = 0;
};

struct Operation {
  ncclComm* comm = nullptr;
  Stream* stream = nullptr;
  std::vector<Message> sends{};
  std::vector<Message> receives{};
  // A named collective's algorithm, which is set up with all the peers. Empty for sends and receives.
  std::string algorithm{};
  // If set, what is received is reduced instead of stored.
  std::function<void(const std::vector<std::string>&)> reduce{};
};

thread_local int group_depth = 0;
thread_local Operation grouped;
thread_local std::vector<std::function<ncclResult_t(Entry&)>> grouped_jobs;

// By communicator and peer: how many more operations it has launched with that peer than the peer has with it.
std::map<std::pair<const ncclComm*, int>, int> leads;

void note_launch(const Operation& operation) {
  ncclComm& comm = *operation.comm;
  if (spans_processes() || comm.is_aborted) return;
  comm.launcher = std::this_thread::get_id();
  std::set<int> peers;
  for (const Message& message : operation.sends) peers.insert(message.peer);
  for (const Message& message : operation.receives) peers.insert(message.peer);
  peers.erase(comm.rank);
  for (const int peer : peers) {
    const auto ahead = std::ranges::find_if(leads, [&](const auto& lead) {
      const auto& [other, its_peer] = lead.first;
      return other->rank == peer && its_peer == comm.rank && other->clique == comm.clique;
    });
    if (ahead == leads.end()) {
      ++leads[{&comm, peer}];
    } else if (--ahead->second == 0) {
      leads.erase(ahead);
    }
  }
}

std::size_t size_of(ncclDataType_t type) {
  if (type == ncclUint8) return 1;
  if (type == ncclFloat16 || type == ncclBfloat16) return 2;
  return type == ncclInt32 || type == ncclUint32 || type == ncclFloat32 ? 4 : 8;
}

std::string label_of(const char* call, std::size_t count, ncclDataType_t type, ncclRedOp_t operation = ncclSum) {
  return call + (" of " + std::to_string(count)) + ", type " + std::to_string(type) + ", operation " +
         std::to_string(operation);
}

// One run of an operation on its stream.
class Progress {
 public:
  explicit Progress(std::shared_ptr<const Operation> operation) : operation_(std::move(operation)) {}

  bool operator()() {
    const ncclComm& comm = *operation_->comm;
    if (comm.is_aborted) return true;
    if (is_broken(comm)) return false;
    require_live(&comm);
    if (!std::exchange(has_arrived_, true)) arrive();
    if (!gather()) pull(comm.clique);
    if (!gather() || !is_matched()) return false;
    deliver();
    return true;
  }

 private:
  // A sender needs to hear that its receiver has come, as NCCL's does.
  void arrive() {
    ncclComm& comm = *operation_->comm;
    for (const Message& message : operation_->receives) {
      if (message.bytes > 0) require_memory(message.to, message.bytes, comm.device);
      post(next_letter(comm, "ready", comm.rank, message.peer), message.label);
      expected_.push_back(next_letter(comm, "data", message.peer, ~comm.rank));
    }
    for (const Message& message : operation_->sends) {
      if (message.bytes > 0) require_memory(message.from, message.bytes, comm.device);
      post(next_letter(comm, "data", comm.rank, message.peer),
           std::string(reinterpret_cast<const char*>(message.from), message.bytes));
      expected_.push_back(next_letter(comm, "ready", message.peer, ~comm.rank));
    }
  }

  bool gather() {
    while (heard_.size() < expected_.size()) {
      std::optional<std::string> letter = collect(expected_[heard_.size()]);
      if (!letter) return false;
      heard_.push_back(std::move(*letter));
    }
    return true;
  }

  // Operations that do not match hang until they are aborted. Nobody may be waiting for their results.
  bool is_matched() const {
    const std::vector<Message>& receives = operation_->receives;
    std::string difference;
    for (std::size_t i = 0; i < receives.size(); ++i) {
      if (heard_[i].size() != receives[i].bytes) difference = "on how much is sent";
    }
    for (std::size_t i = 0; i < operation_->sends.size(); ++i) {
      const std::string& ours = operation_->sends[i].label;
      const std::string& theirs = heard_[receives.size() + i];
      if (ours != theirs) difference = std::string(ours).append(" meets ").append(theirs);
    }
    if (difference.empty()) return true;
    if (is_polling() && operation_->comm->device == current_device()) violation("members disagree: " + difference);
    return false;
  }

  void deliver() {
    const std::vector<Message>& receives = operation_->receives;
    heard_.resize(receives.size());
    for (std::size_t i = 0; i < receives.size(); ++i) {
      if (!operation_->reduce && receives[i].bytes > 0)
        std::memcpy(receives[i].to, heard_[i].data(), receives[i].bytes);
    }
    if (operation_->reduce) operation_->reduce(heard_);
  }

  std::shared_ptr<const Operation> operation_;
  bool has_arrived_ = false;
  std::vector<std::string> expected_;
  std::vector<std::string> heard_;
};

// The first use of an algorithm or a peer waits on the host for the other ends. Returns the letters to wait for.
std::vector<std::string> connect(const Operation& operation) {
  ncclComm& comm = *operation.comm;
  std::vector<std::string> expected;
  const auto greet = [&](const Message& message, const char* ours, const char* theirs) {
    if (!comm.connections.insert(operation.algorithm + ours + std::to_string(message.peer)).second) return;
    post(next_letter(comm, ours, comm.rank, message.peer), "");
    expected.push_back(next_letter(comm, theirs, message.peer, ~comm.rank));
  };
  for (const Message& message : operation.sends) greet(message, "connect", "accept");
  for (const Message& message : operation.receives) greet(message, "accept", "connect");
  return expected;
}

// Another process cannot make our streams run, so a thread does, as far as its peers need.
void keep_streams_running() {
  static const std::jthread device([](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
      const Entry entry("the device");
      push_collectives();
    }
  });
}

ncclResult_t launch(Entry& entry, Operation made) {
  if (spans_processes()) keep_streams_running();
  const auto operation = std::make_shared<const Operation>(std::move(made));
  ++operation->comm->callers;
  await_room(entry, *operation->stream);
  --operation->comm->callers;
  return carry_out(entry, *operation->comm, [operation, expected = connect(*operation)]() mutable {
    for (; !expected.empty(); expected.pop_back()) {
      if (!collect(expected.back())) return false;
    }
    Stream& stream = *operation->stream;
    if (stream.capture) operation->comm->captures.push_back(stream.capture);
    submit_collective(stream, [operation] {
      note_launch(*operation);
      return Work{Progress(operation), operation->comm->clique};
    });
    return true;
  });
}

Operation open(ncclComm_t comm, cudaStream_t stream) {
  require_ready(comm);
  require(!comm->is_finalised && comm->error == ncclSuccess, "a communicator is used after its end");
  require(stream_of(stream).device == comm->device, "a communicator is used with a stream of another device");
  return {comm, &stream_of(stream)};
}

// `splits` says that each peer is sent its own `count` elements; `joins`, that each peer's have their own place.
ncclResult_t collective(const char* call, const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream, bool splits, bool joins) {
  Entry entry(call);
  require(group_depth == 0, "collectives in groups are not modelled");
  Operation operation = open(comm, stream);
  if (count == 0) return ncclSuccess;
  const std::size_t bytes = count * size_of(type);
  const auto* source = static_cast<const std::byte*>(from);
  auto* result = static_cast<std::byte*>(to);
  const auto ranks = static_cast<std::size_t>(comm->ranks);
  const auto rank = static_cast<std::size_t>(comm->rank);
  const bool is_in_place =
      !(splits && joins) && source + (splits ? rank * bytes : 0) == result + (joins ? rank * bytes : 0);
  require(is_in_place || !overlap(from, (splits ? ranks : 1) * bytes, to, (joins ? ranks : 1) * bytes),
          "a collective's buffers overlap, and not in the way that makes it in place");
  const std::string label = label_of(call, count, type, reduction);
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    operation.sends.push_back({static_cast<int>(peer), label, source + (splits ? peer * bytes : 0), nullptr, bytes});
    operation.receives.push_back({static_cast<int>(peer), label, nullptr, result + (joins ? peer * bytes : 0), bytes});
  }
  if (!joins) operation.reduce = reducer(type, splits ? rank + 1 : 1, reduction, result);
  operation.algorithm = label_of(call, count, type);
  const ncclResult_t launched = launch(entry, std::move(operation));
  // Up to 2.23, named collectives do not say that they are still in progress.
  return launched == ncclInProgress && settings().nccl_version < 22400 ? ncclSuccess : launched;
}

ncclResult_t point_to_point(const char* call, Message message, ncclComm_t comm, cudaStream_t stream, bool sends) {
  Entry entry(call);
  const Operation opened = open(comm, stream);
  require(message.peer >= 0 && message.peer < comm->ranks, "a peer is outside its communicator");
  require(message.peer != comm->rank || group_depth > 0, "a message to oneself needs a group");
  if (grouped.comm == nullptr) grouped = opened;
  require(grouped.comm == comm && grouped.stream == opened.stream, "groups over several streams are not modelled");
  (sends ? grouped.sends : grouped.receives).push_back(std::move(message));
  return group_depth > 0 ? ncclSuccess : launch(entry, std::exchange(grouped, {}));
}

}  // namespace

namespace doubles {

ncclResult_t now_or_at_group_end(Entry& entry, std::function<ncclResult_t(Entry&)> job) {
  if (group_depth == 0) return job(entry);
  grouped_jobs.push_back(std::move(job));
  return ncclSuccess;
}

void forget_launches(const ncclComm& comm) {
  std::erase_if(leads, [&](const auto& lead) { return lead.first.first == &comm; });
}

void require_peers_have_launched(const char* call) {
  for (const auto& [pair, count] : leads) {
    if (pair.first->launcher != std::this_thread::get_id()) continue;
    violation(std::string(call) + " may keep a thread from launching the collective that this GPU waits for");
  }
}

}  // namespace doubles

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Entry entry(__func__);
  require(group_depth > 0, "a group ends that has not started");
  if (--group_depth > 0) return ncclSuccess;
  ncclResult_t result = ncclSuccess;
  for (const auto& job : std::exchange(grouped_jobs, {})) result = job(entry);
  if (grouped.comm == nullptr) return result;
  for (const Message& in : grouped.receives) {
    for (const Message& out : grouped.sends) {
      require(!overlap(in.to, in.bytes, out.from, out.bytes), "a group receives into what it sends");
    }
  }
  return launch(entry, std::exchange(grouped, {}));
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective(__func__, from, to, count, type, ncclSum, comm, stream, false, true);
}

ncclResult_t ncclAlltoAll(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return collective(__func__, from, to, count, type, ncclSum, comm, stream, true, true);
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, operation, comm, stream, false, false);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, operation, comm, stream, true, false);
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const Message message{peer, label_of("a message", count, type), static_cast<const std::byte*>(from), nullptr,
                        count * size_of(type)};
  return point_to_point(__func__, message, comm, stream, true);
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (settings().fault == Fault::short_receives) --count;
  const Message message{peer, label_of("a message", count, type), nullptr, static_cast<std::byte*>(to),
                        count * size_of(type)};
  return point_to_point(__func__, message, comm, stream, false);
}
