// Collectives on host data: all-gather and broadcast of strings, and throwing one rank's exception on all ranks.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstring>
#include <exception>
#include <string>
#include <vector>

#include "typeshard/runtime/redistribute.hpp"

namespace typeshard::detail {

// All-gathers `bytes` bytes from each rank into `all`, in mesh order. `bytes` is a multiple of 4.
TYPESHARD_COLD inline void all_gather_on_host(const DeviceMesh& mesh, const void* own, Index bytes, void* all,
                                              const CallSite& site) {
  if (bytes == 0) return;
  Queue& queue = mesh.rank().queue();
  const Array piece = allocate_bytes(mesh, bytes, site);
  queue.upload(dense_copy(bytes / 4), 4, static_cast<const std::byte*>(own), piece->data);
  const Array whole = gather_bytes(*piece, ~Mask{0}, mix_text(0, site.operation), site);
  queue.download(whole->data, static_cast<std::byte*>(all), bytes * mesh.size());
  // A dry run has no peers, so every rank is taken to send this rank's bytes.
  for (Index member = 0; member < mesh.size() && !queue.holds_data(); ++member) {
    std::memcpy(static_cast<std::byte*>(all) + member * bytes, own, to_size(bytes));
  }
}

struct GatheredStrings {
  // The different strings, ordered by the first rank that sent each.
  std::vector<std::string> distinct;
  // For each rank of the mesh, the index of its string in `distinct`.
  std::vector<std::size_t> of_member;
};

// One small collective if all ranks pass the same string, and two otherwise.
TYPESHARD_COLD inline GatheredStrings all_gather_strings(const DeviceMesh& mesh, std::string own,
                                                         const CallSite& site) {
  const auto length = static_cast<Index>(own.size());
  const Digest summary[] = {own.size(), mix_bytes(own.size(), own.data(), length)};
  const std::size_t members = to_size(mesh.size());
  std::vector<Digest> summaries(2 * members);
  all_gather_on_host(mesh, summary, sizeof summary, summaries.data(), site);

  GatheredStrings texts;
  std::vector<std::size_t> firsts;
  Index longest = 0;
  for (std::size_t member = 0; member < members; ++member) {
    std::size_t kind = 0;
    while (kind < firsts.size() && summaries[2 * firsts[kind] + 1] != summaries[2 * member + 1]) ++kind;
    if (kind == firsts.size()) firsts.push_back(member);
    texts.of_member.push_back(kind);
    longest = max(longest, static_cast<Index>(summaries[2 * member]));
  }
  if (firsts.size() == 1) {
    texts.distinct.push_back(std::move(own));
    return texts;
  }
  own.resize(to_size(ceil_div(longest, 4) * 4));
  std::string all(own.size() * members, '\0');
  all_gather_on_host(mesh, own.data(), static_cast<Index>(own.size()), all.data(), site);
  for (const std::size_t first : firsts) texts.distinct.push_back(all.substr(first * own.size(), summaries[2 * first]));
  return texts;
}

// Returns rank 0's string on every rank of the mesh.
inline std::string broadcast_string(const DeviceMesh& mesh, const std::string& own, const CallSite& site) {
  return all_gather_strings(mesh, mesh.index() == 0 ? own : std::string(), site).distinct[0];
}

// The rank in the launch of the mesh's rank number `member`.
inline int global_rank(const DeviceMesh& mesh, Index member) {
  return mesh.order()[to_size(mesh.copy_of_rank(mesh.rank().index()) * mesh.size() + member)];
}

// Stores this rank's first exception, so that the rank can still join the collectives that its peers expect.
class DeferredError {
 public:
  DeferredError(const DeviceMesh& mesh, const CallSite& site) : mesh_(mesh), site_(site) {}

  // `work` must not communicate, since it is skipped after a failure.
  template <std::invocable Work>
  void run(Work&& work) {
    if (!failure_.empty()) return;
    try {
      work();
    } catch (const Error& error) {
      failure_ = error.what();
    } catch (const std::exception& error) {
      failure_ = join({"typeshard: ", error.what()});
    }
  }

  // Collective. If any rank has failed, every rank throws the message of the lowest such rank.
  TYPESHARD_COLD void throw_on_all_ranks() const {
    const GatheredStrings failures = all_gather_strings(mesh_, failure_, site_);
    for (Index member = 0; member < mesh_.size(); ++member) {
      const std::string& failure = failures.distinct[failures.of_member[to_size(member)]];
      if (failure.empty()) continue;
      if (failure.find("\n  in ") != std::string::npos) throw Error(failure);
      fail_on(global_rank(mesh_, member), site_, failure);
    }
  }

 private:
  const DeviceMesh& mesh_;
  CallSite site_;
  std::string failure_;
};

// Collective. Runs `work`, which must not communicate; if it throws on any rank, every rank throws.
template <std::invocable Work>
void together(const DeviceMesh& mesh, const CallSite& site, Work&& work) {
  DeferredError deferred(mesh, site);
  deferred.run(work);
  deferred.throw_on_all_ranks();
}

}  // namespace typeshard::detail
