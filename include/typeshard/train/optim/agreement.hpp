// Lets the ranks of a mesh share what only their hosts know: lists, decisions and failures.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstring>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "typeshard/runtime/redistribute.hpp"

namespace typeshard::detail {

// Fills `all` with every member's `bytes`, a multiple of 4, in the order of the mesh.
TYPESHARD_COLD inline void gather_on_host(const DeviceMesh& mesh, const void* own, Index bytes, void* all,
                                          const CallSite& site) {
  if (bytes == 0) return;
  Queue& queue = mesh.rank().queue();
  const Array piece = allocate_bytes(mesh, bytes, site);
  queue.upload(dense_copy(bytes / 4), 4, static_cast<const std::byte*>(own), piece->data);
  const Array whole = gather_bytes(*piece, ~Mask{0}, mix_text(0, site.operation), site);
  queue.download(whole->data, static_cast<std::byte*>(all), bytes * mesh.size());
  // In a dry run, every member says what this one does.
  for (Index member = 0; member < mesh.size() && !queue.holds_data(); ++member) {
    std::memcpy(static_cast<std::byte*>(all) + member * bytes, own, to_size(bytes));
  }
}

struct Texts {
  // In the order of the first member that gave each.
  std::vector<std::string> distinct;
  // For each member, which of them it gave.
  std::vector<std::size_t> of_member;
};

// One small collective if all members give the same text, and two otherwise.
TYPESHARD_COLD inline Texts gather_texts(const DeviceMesh& mesh, std::string own, const CallSite& site) {
  const auto length = static_cast<Index>(own.size());
  const Digest summary[] = {own.size(), mix_bytes(own.size(), own.data(), length)};
  const std::size_t members = to_size(mesh.size());
  std::vector<Digest> summaries(2 * members);
  gather_on_host(mesh, summary, sizeof summary, summaries.data(), site);

  Texts texts;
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
  gather_on_host(mesh, own.data(), static_cast<Index>(own.size()), all.data(), site);
  for (const std::size_t first : firsts) texts.distinct.push_back(all.substr(first * own.size(), summaries[2 * first]));
  return texts;
}

// The first member's text, on all.
inline std::string text_of_first(const DeviceMesh& mesh, const std::string& own, const CallSite& site) {
  return gather_texts(mesh, mesh.index() == 0 ? own : std::string(), site).distinct[0];
}

// The launch's number for a member of a mesh.
inline int rank_of_member(const DeviceMesh& mesh, Index member) {
  return mesh.order()[to_size(mesh.copy_of_rank(mesh.rank().index()) * mesh.size() + member)];
}

// Holds back this rank's first failure, so that it can still join the collectives that the others expect.
class Attempt {
 public:
  Attempt(const DeviceMesh& mesh, const CallSite& site) : mesh_(mesh), site_(site) {}

  // `work` must not communicate. It is left out after a failure.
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

  // Collective: if any member has failed, all throw the first one's message.
  TYPESHARD_COLD void settle() const {
    const Texts failures = gather_texts(mesh_, failure_, site_);
    for (Index member = 0; member < mesh_.size(); ++member) {
      const std::string& failure = failures.distinct[failures.of_member[to_size(member)]];
      if (failure.empty()) continue;
      if (failure.find("\n  in ") != std::string::npos) throw Error(failure);
      fail_on(rank_of_member(mesh_, member), site_, failure, "");
    }
  }

 private:
  const DeviceMesh& mesh_;
  CallSite site_;
  std::string failure_;
};

// Runs `work`, which does not communicate, on every member. If it throws on one, it throws on all.
template <std::invocable Work>
void together(const DeviceMesh& mesh, const CallSite& site, Work&& work) {
  Attempt attempt(mesh, site);
  attempt.run(work);
  attempt.settle();
}

}  // namespace typeshard::detail
