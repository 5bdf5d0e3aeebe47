// The bookkeeping of a paged KV cache: its sequences, their pages, and the batch of one step.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <utility>
#include <vector>

#include "typeshard/attention/arguments.hpp"
#include "typeshard/ops/op.hpp"

namespace typeshard {

/// What a `PagedKvCache` is built from. Of these, only `layers` makes a token cost more memory.
struct PagedCacheOptions {
  Index layers = 1;
  /// The most tokens of one sequence, and the most sequences of one step.
  Index capacity = 8192, max_sequences = 256;
  /// The widest window of its layers, whose earlier pages are freed; -1 keeps all.
  Index window_left = -1;
  /// `dyn` if values are as long as keys.
  Index value_dim = dyn;
};

/// One sequence's part of a step.
struct NewTokens {
  Index sequence = 0, count = 1;
};

namespace detail {

class PageTable {
 public:
  // A row of the step: `count` tokens from position `first` on.
  struct Row {
    Index sequence, first, count;
  };

  // A page is `page_elements` of `type`, for all the layers.
  PageTable(const DeviceMesh& mesh, DType type, Index page_elements, const PagedCacheOptions& options,
            const CallSite& site)
      : options_(options),
        type_(type),
        page_elements_(page_elements),
        lists_(allocate_flat(mesh, DType::i64, options.max_sequences * (1 + ceil_div(options.capacity, page_tokens)),
                             site)) {
    end_step(site);
  }

  const PagedCacheOptions& options() const { return options_; }
  const DeviceMesh& mesh() const { return lists_->mesh; }
  const std::vector<Row>& rows() const { return rows_; }
  Digest digest() const { return digest_; }

  // In the device's memory, at addresses that never change: each row's last position, or -1; and the addresses of the
  // pages, as [page, max_sequences].
  const Index* last_positions() const { return lists_->as<const Index>(); }
  const Index* addresses() const { return last_positions() + options_.max_sequences; }

  Index length(Index sequence, const CallSite& site) { return find(sequence, site).length; }

  Index add() {
    sequences_[next_id_];
    return next_id_++;
  }

  Index fork(Index sequence, const CallSite& site) {
    sequences_.emplace(next_id_, whole(sequence, site));
    end_step(site);
    return next_id_++;
  }

  void remove(Index sequence, const CallSite& site) {
    find(sequence, site);
    end_step(site);
    sequences_.erase(sequence);
  }

  void truncate(Index sequence, Index tokens, const CallSite& site) {
    Sequence& own = find(sequence, site);
    if (tokens < 0 || tokens > own.length)
      fail(site, {"a sequence of ", own.length, " tokens cannot be cut to ", tokens});
    if (first_page(tokens) * page_tokens < tokens && !own.pages[to_size(first_page(tokens))]) {
      fail(site, {"a sequence cannot be cut to ", tokens, " tokens, since its window has left them behind"});
    }
    end_step(site);
    own.length = tokens;
    own.written = min(own.written, tokens);
    own.pages.resize(to_size(ceil_div(tokens, page_tokens)));
  }

  // If this throws, every sequence is as it was.
  void schedule(const std::vector<NewTokens>& batch, const CallSite& site) {
    if (std::cmp_greater(batch.size(), options_.max_sequences)) {
      fail(site, {"a step has ", static_cast<Index>(batch.size()), " sequences, and the cache's max_sequences is ",
                  options_.max_sequences});
    }
    std::map<Index, bool> listed;
    std::vector<Row> rows;
    for (const auto& [sequence, count] : batch) {
      const Index held = whole(sequence, site).length;
      if (std::exchange(listed[sequence], true)) fail(site, {"a step lists sequence ", sequence, " twice"});
      if (count < 1 || count > options_.capacity - held) {
        fail(site, {"a step gives a sequence 1 or more tokens, up to the cache's capacity of ", options_.capacity,
                    "; sequence ", sequence, " holds ", held, ", and was given ", count, " more"});
      }
      rows.push_back({sequence, held, count});
    }
    end_step(site);
    for (const Row& row : rows) make_room(find(row.sequence, site), row, site);
    upload(rows, site);
    rows_ = std::move(rows);
    for (const Row& row : rows_) {
      find(row.sequence, site).length += row.count;
      digest_ = digest_of_arguments(digest_, row.sequence, row.first, row.count);
    }
  }

  bool has_run(Index layer) const { return !has_graph_ && is_done_[to_size(layer)]; }

  // Once a graph holds a call, the host no longer sees which have run.
  void finish_layer(Index layer, bool is_captured, const CallSite& site) {
    has_graph_ = has_graph_ || is_captured;
    is_done_[to_size(layer)] = true;
    if (std::find(is_done_.begin(), is_done_.end(), false) != is_done_.end()) return;
    for (const Row& row : rows_) find(row.sequence, site).written = row.first + row.count;
  }

 private:
  struct Sequence {
    Index length = 0;
    // The tokens that every layer has.
    Index written = 0;
    // Forks share pages. Those before the window are empty handles.
    std::vector<Array> pages;
  };

  Sequence& find(Index sequence, const CallSite& site) {
    const auto found = sequences_.find(sequence);
    if (found == sequences_.end()) fail(site, {"the cache has no sequence ", sequence});
    return found->second;
  }

  const Sequence& whole(Index sequence, const CallSite& site) {
    const Sequence& own = find(sequence, site);
    if (own.written == own.length || has_graph_) return own;
    fail(site, {"not every layer has attended to the last step of sequence ", sequence, "; truncate it to ",
                own.written, " tokens, or remove it"});
  }

  // Of those that the token at `position` sees.
  Index first_page(Index position) const {
    return options_.window_left < 0 ? 0 : max(position - options_.window_left, 0) / page_tokens;
  }

  void make_room(Sequence& own, const Row& row, const CallSite& site) const {
    for (Index p = first_page(row.first) - 1; p >= 0 && own.pages[to_size(p)]; --p) own.pages[to_size(p)] = {};
    own.pages.resize(to_size(ceil_div(row.first + row.count, page_tokens)));
    for (std::size_t p = to_size(row.first / page_tokens); p < own.pages.size(); ++p) {
      if (own.pages[p] && !own.pages[p]->is_shared()) continue;
      Array page = allocate_flat(mesh(), type_, page_elements_, site);
      if (own.pages[p]) copy(*own.pages[p], *page, dense_copy(page_elements_));
      own.pages[p] = std::move(page);
    }
  }

  void upload(const std::vector<Row>& rows, const CallSite& site) {
    const std::size_t width = to_size(options_.max_sequences);
    std::vector<Index> lists(width, -1);
    for (std::size_t r = 0; r < rows.size(); ++r) {
      const auto& pages = find(rows[r].sequence, site).pages;
      lists[r] = rows[r].first + rows[r].count - 1;
      if (lists.size() < (1 + pages.size()) * width) lists.resize((1 + pages.size()) * width);
      for (std::size_t p = 0; p < pages.size(); ++p) {
        if (pages[p]) lists[(1 + p) * width + r] = reinterpret_cast<Index>(pages[p]->data);
      }
    }
    mesh().rank().queue().upload(dense_copy(static_cast<Index>(lists.size())), sizeof(Index),
                                 reinterpret_cast<const std::byte*>(lists.data()), lists_->data);
  }

  // After this no call, nor a graph's replay, touches a page.
  void end_step(const CallSite& site) {
    mesh().rank().require_current(site);
    upload({}, site);
    rows_.clear();
    digest_ = 0;
    is_done_.assign(to_size(options_.layers), false);
  }

  PagedCacheOptions options_;
  DType type_;
  Index page_elements_;
  Array lists_;
  std::map<Index, Sequence> sequences_;
  Index next_id_ = 0;
  bool has_graph_ = false;

  std::vector<Row> rows_;
  Digest digest_ = 0;
  std::vector<bool> is_done_;
};

}  // namespace detail
}  // namespace typeshard
