// The life of NCCL communicators. One that does not block does nothing until it has been polled a few times.
#include "communicator.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <set>
#include <unordered_map>

#include "capture.hpp"

namespace doubles {
namespace {

const char* const network = std::getenv("TYPESHARD_PRETEND_NETWORK");
std::unordered_map<std::string, std::string> letters;
int broken_gpu = -1;
bool breakage_is_reported = false;

// Has every member tell every other two numbers, and then calls `then` with all of them.
using Numbers = std::vector<std::pair<int, int>>;
std::function<bool()> all_tell(ncclComm& comm, const char* series, std::pair<int, int> own,
                               std::function<void(const Numbers&)> then) {
  std::vector<std::string> expected;
  for (int peer = 0; peer < comm.ranks; ++peer) {
    post(next_letter(comm, series, comm.rank, peer), std::to_string(own.first) + " " + std::to_string(own.second));
    expected.push_back(next_letter(comm, series, peer, ~comm.rank));
  }
  return [expected, then = std::move(then), heard = Numbers{}]() mutable {
    while (heard.size() < expected.size()) {
      const std::optional<std::string> text = collect(expected[heard.size()]);
      if (!text) return false;
      heard.emplace_back(std::stoi(*text), std::stoi(text->substr(text->find(' '))));
    }
    then(heard);
    return true;
  };
}

bool blocks(const ncclConfig_t* config, bool by_default) {
  require(config == nullptr || config->magic == 0xcafebeef, "a config is not from NCCL_CONFIG_INITIALIZER");
  return !settings().nccl_never_blocks && (config != nullptr ? config->blocking != 0 : by_default);
}

void require_no_graphs(const ncclComm& comm) {
  for (const std::weak_ptr<Capture>& entry : comm.captures) {
    const std::shared_ptr<Capture> capture = entry.lock();
    require(!capture || (!capture->is_open && capture->graphs == 0),
            "NCCL would wait for ever for a graph to be destroyed");
  }
}

ncclResult_t answer(ncclComm_t comm, int* out, int ncclComm::* field) {
  const Entry entry("ncclCommQuery");
  require_ready(comm);
  *out = comm->*field;
  return ncclSuccess;
}

}  // namespace

// The receiver passes its own rank inverted, so that a letter to oneself is counted apart at its two ends.
std::string next_letter(ncclComm& comm, const char* series, int from, int to) {
  const std::string name = series + ("-" + std::to_string(from)) + "-" + std::to_string(to < 0 ? ~to : to) + "-";
  return comm.clique + "-" + name + std::to_string(comm.counters[to < 0 ? name + "in" : name]++);
}

void post(const std::string& letter, std::string contents) {
  if (network == nullptr) {
    letters[letter] = std::move(contents);
    return;
  }
  const std::string path = network + ("/" + letter);
  std::ofstream(path + ".part", std::ios::binary) << contents;
  require(std::rename((path + ".part").c_str(), path.c_str()) == 0, "cannot write to TYPESHARD_PRETEND_NETWORK");
}

std::optional<std::string> collect(const std::string& letter) {
  if (network == nullptr) {
    auto found = letters.extract(letter);
    return found ? std::optional(std::move(found.mapped())) : std::nullopt;
  }
  const std::string path = network + ("/" + letter);
  std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::remove(path.c_str());
  return std::string(std::istreambuf_iterator<char>(file), {});
}

bool spans_processes() { return network != nullptr; }
bool is_broken(const ncclComm& comm) { return comm.device == broken_gpu; }

void break_nccl(int gpu, bool is_reported) {
  const Entry entry(__func__);
  broken_gpu = gpu;
  breakage_is_reported = is_reported;
}

void require_ready(ncclComm_t comm) {
  require_live(comm);
  require(!comm->unfinished, "a communicator is used while an earlier call is still in progress");
}

ncclResult_t carry_out(Entry& entry, ncclComm& comm, std::function<bool()> task, int most_seconds) {
  if (comm.blocks) {
    bool is_done = false;
    ++comm.callers;
    entry.block_until([&] { return (is_done = task()) || comm.is_aborted; }, most_seconds);
    --comm.callers;
    return is_done ? comm.error : ncclSystemError;
  }
  count_call("a thread of NCCL");
  comm.launcher = std::this_thread::get_id();
  comm.unfinished = std::move(task);
  comm.polls = 0;
  return ncclInProgress;
}

}  // namespace doubles

using namespace doubles;

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "invalid usage";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetVersion(int* version) {
  *version = settings().nccl_version;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Entry entry(__func__);
  static int made = 0;
  // Digits up to the last byte, so that all of it must arrive.
  std::snprintf(id->internal, sizeof id->internal, "id%063d%062d", static_cast<int>(getpid()), ++made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  Entry entry(__func__);
  const std::string text(id.internal, strnlen(id.internal, sizeof id.internal));
  require(text.starts_with("id") && text.size() == sizeof id.internal - 1, "an id is not from ncclGetUniqueId");
  require(rank >= 0 && rank < ranks, "a rank is outside its communicator");
  const std::string clique = std::to_string(std::hash<std::string>{}(text));
  ncclComm* made = *comm = create(ncclComm{clique, ranks, rank, current_device(), blocks(config, true)});
  const auto check_members = [made](const Numbers& members) {
    std::set<int> devices;
    for (const auto& [device, count] : members) {
      require(count == made->ranks, "members disagree on the size of a communicator");
      if (!devices.insert(device).second) made->error = ncclInvalidUsage;
    }
  };
  return now_or_at_group_end(entry, [=](Entry& inside) {
    return carry_out(inside, *made, all_tell(*made, "init", {made->device, ranks}, check_members));
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  Entry entry(__func__);
  require_ready(comm);
  require(color >= 0, "NCCL_SPLIT_NOCOLOR is not modelled");
  *child = nullptr;
  const std::string clique =
      comm->clique + "." + std::to_string(comm->counters["splits"]++) + "." + std::to_string(color);
  const bool child_blocks = blocks(config, comm->blocks);
  return carry_out(entry, *comm, all_tell(*comm, "split", {color, key}, [=](const Numbers& members) {
                     ncclComm made{clique, 0, 0, comm->device, child_blocks};
                     for (int peer = 0; peer < comm->ranks; ++peer) {
                       const auto [its_color, its_key] = members[static_cast<std::size_t>(peer)];
                       made.ranks += its_color == color ? 1 : 0;
                       made.rank += its_color == color && std::pair(its_key, peer) < std::pair(key, comm->rank) ? 1 : 0;
                     }
                     *child = create(made);
                   }));
}

// It ends once the communicator is quiet on every member.
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Entry entry(__func__);
  require_ready(comm);
  require_no_graphs(*comm);
  comm->is_finalised = true;
  return carry_out(entry, *comm, all_tell(*comm, "finalize", {}, [](const Numbers& /*members*/) {}), 3600);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Entry entry(__func__);
  require_ready(comm);
  require_no_graphs(*comm);
  release(comm);
  return ncclSuccess;
}

// In a group it only raises the flag, and the group's end frees.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Entry entry(__func__);
  require_live(comm);
  require(!std::exchange(comm->is_aborted, true), "a communicator is aborted twice");
  comm->unfinished = nullptr;
  forget_launches(*comm);
  return now_or_at_group_end(entry, [comm](Entry& /*inside*/) {
    require(comm->callers == 0, "a communicator is freed while a thread is inside it");
    require_no_graphs(*comm);
    release(comm);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Entry entry(__func__);
  require_live(comm);
  // Work goes on the stream as that of the thread that asked for it, so a watchdog's polls do not count.
  const bool is_caller = comm->launcher == std::this_thread::get_id();
  if (comm->unfinished && is_caller && ++comm->polls > 1 && comm->unfinished()) comm->unfinished = nullptr;
  *state = comm->unfinished ? ncclInProgress : comm->error;
  if (is_broken(*comm) && breakage_is_reported) *state = ncclSystemError;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) { return answer(comm, count, &ncclComm::ranks); }
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) { return answer(comm, device, &ncclComm::device); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return answer(comm, rank, &ncclComm::rank); }
