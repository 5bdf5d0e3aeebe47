// Reads and checks training data, and cuts a text into batches.
#include "corpus.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <new>
#include <string>
#include <string_view>
#include <system_error>

#include "../text/tokenizer.hpp"
#include "attention_mask.hpp"
#include "prompt.hpp"
#include "typeshard/io/checksum.hpp"

namespace lm {
namespace {

namespace fs = std::filesystem;
using typeshard::Error;
using typeshard::detail::Checksum;

constexpr const char* input_ids = "input_ids";
constexpr const char* labels_name = "labels";
constexpr const char* mask_name = "attention_mask";
constexpr const char* positions_name = "position_ids";
// The default of transformers, and of `cross_entropy`.
constexpr Index ignored_label = -100;

[[noreturn]] void refuse(const fs::path& file, const std::string& problem) {
  throw Error("typeshard: " + file.string() + ": " + problem);
}

// The checksum of all the ids added so far, in order.
struct RunningChecksum {
  Checksum sum = 0;
  Index count = 0;

  void add(const std::vector<Index>& ids) {
    sum += typeshard::detail::checksum_of<std::uint64_t>(ids.data(), count, std::ssize(ids));
    count += std::ssize(ids);
  }
  std::string text() const { return " with checksum " + typeshard::detail::hexadecimal(sum); }
};

// The first word boundary from `from` on at which a cut changes no nearby token; else the end of the text.
std::size_t find_cut(const text::Tokenizer& tokenizer, std::string_view utf8, std::size_t from) {
  constexpr std::size_t context = 2048;
  constexpr const char* spaces = " \n";
  for (std::size_t at = from; at < utf8.size(); at += context) {
    at = utf8.find_first_of(spaces, utf8.find_first_not_of(spaces, at));
    if (at == std::string_view::npos) break;
    // Some tokenizers join a newline to the punctuation before it, so a cut after the newline is tried too.
    for (const std::size_t cut : {at, at + 1}) {
      std::size_t begin = cut - context;
      std::size_t end = std::min(cut + context, utf8.size());
      const auto is_continuation = [&](std::size_t i) { return (static_cast<unsigned char>(utf8[i]) >> 6U) == 2; };
      while (is_continuation(begin)) --begin;
      while (end < utf8.size() && is_continuation(end)) ++end;
      std::vector<Index> ids = tokenizer.encode(utf8.substr(begin, cut - begin), false);
      for (const Index id : tokenizer.encode(utf8.substr(cut, end - cut), false)) ids.push_back(id);
      if (ids == tokenizer.encode(utf8.substr(begin, end - begin), false)) return cut;
    }
  }
  return utf8.size();
}

// Passes the ids of `encode(utf8)` to `take` in chunks, since the tokenizer needs some 30 bytes for each input byte.
void encode_in_parts(const text::Tokenizer& tokenizer, std::string_view utf8,
                     const std::function<void(const std::vector<Index>&)>& take) {
  constexpr std::size_t part_bytes = std::size_t{1} << 18;
  std::size_t cut = find_cut(tokenizer, utf8, part_bytes);
  std::vector<Index> first = tokenizer.encode(utf8.substr(0, cut));
  if (cut == utf8.size()) return take(first);

  // The template's closing tokens belong after the last part.
  const std::vector<Index> bare = tokenizer.encode(utf8.substr(0, cut), false);
  const auto closing = std::search(first.begin(), first.end(), bare.begin(), bare.end()) + std::ssize(bare);
  take({first.begin(), closing});
  while (cut < utf8.size()) {
    const std::size_t begin = cut;
    cut = find_cut(tokenizer, utf8, begin + part_bytes);
    take(tokenizer.encode(utf8.substr(begin, cut - begin), false));
  }
  take({closing, first.end()});
}

void require_known_tensors(const fs::path& file, const typeshard::Safetensors& stored) {
  for (const std::string& name : stored.names()) {
    if (name == input_ids || name == labels_name || name == mask_name || name == positions_name) continue;
    refuse(file, "tensor " + typeshard::detail::in_quotes(name) +
                     " is not supported: a file of batches holds only 'input_ids', 'labels', 'attention_mask' and "
                     "'position_ids'");
  }
}

// The ids, except where a token or the one before it is padding, or the two lie in different documents.
std::vector<Index> implied_labels(const Tokens& batch) {
  std::vector<Index> labels = batch.ids;
  const std::vector<Index>&mask = batch.attention_mask, &positions = batch.position_ids;
  for (std::size_t i = 1; i < labels.size(); ++i) {
    const bool is_padded = !mask.empty() && (mask[i] == 0 || mask[i - 1] == 0);
    if (is_padded || (!positions.empty() && positions[i] <= positions[i - 1])) labels[i] = ignored_label;
  }
  return labels;
}

std::vector<Index> shape_of_batches(const fs::path& file, const typeshard::Safetensors& stored, const Settings& model) {
  std::vector<Index> shape = stored.shape(input_ids);
  if (shape.size() != 3) {
    refuse(file, "'input_ids' has " + std::to_string(shape.size()) + " dimensions; expected [steps, batch, sequence]");
  }
  if (shape[0] == 0 || shape[1] == 0) refuse(file, "'input_ids' is empty");
  if (shape[2] < 2)
    refuse(file, "the sequences of 'input_ids' are too short: it takes two tokens to predict one from the other");
  if (shape[2] > model.max_positions && !stored.contains(positions_name)) {
    refuse(file, "the sequences of 'input_ids' are too long: they have " + std::to_string(shape[2]) +
                     " tokens, and the model's context holds " + std::to_string(model.max_positions) + " positions");
  }
  for (const std::string name : {labels_name, mask_name, positions_name}) {
    if (!stored.contains(name) || stored.shape(name) == shape) continue;
    refuse(file, "'" + name + "' has shape " + typeshard::detail::list_text(stored.shape(name)) +
                     ", but 'input_ids' has " + typeshard::detail::list_text(shape));
  }
  return shape;
}

}  // namespace

Corpus Corpus::of_text(const fs::path& file, const fs::path& model_folder, const Settings& model) try {
  Corpus corpus;
  corpus.is_wide_ = model.vocabulary > 65536;
  RunningChecksum checksum;
  const std::string utf8 = text::read_text(file);
  const text::Tokenizer tokenizer(model_folder);
  corpus.note_ = tokenizer.note();
  encode_in_parts(tokenizer, utf8, [&](const std::vector<Index>& ids) {
    const std::string earlier =
        checksum.count > 0 ? " after its first " + std::to_string(checksum.count) + " tokens" : "";
    require_in_vocabulary(ids, model, file.string() + earlier);
    checksum.add(ids);
    for (const Index id : ids) {
      corpus.text_.push_back(static_cast<std::uint16_t>(id));
      if (corpus.is_wide_) corpus.text_.push_back(static_cast<std::uint16_t>(id / 65536));
    }
  });
  if (corpus.tokens() < 2) refuse(file, "is too short: it takes two tokens to predict one from the other");
  corpus.fingerprint_ = "a text of " + std::to_string(corpus.tokens()) + " tokens" + checksum.text();
  return corpus;
} catch (const std::bad_alloc&) {
  refuse(file,
         "ran out of host memory while tokenizing it; it takes up to twice the text's size, and 2 or 4 bytes for each "
         "token. Give the tokens as --batches, which is read a step at a time");
}

Corpus Corpus::of_batches(const fs::path& file, const Settings& model) {
  std::error_code ignored;
  if (fs::is_regular_file(file, ignored) && fs::is_empty(file, ignored)) refuse(file, "is empty");
  Corpus corpus;
  const typeshard::Safetensors& stored = corpus.batches_.emplace(file);
  const std::vector<Index> shape = shape_of_batches(file, stored, model);
  require_known_tensors(file, stored);
  // Checks every step up front, so that a bad id cannot end a run after hours.
  RunningChecksum checksum;
  bool has_target = false;
  for (Index step = 0; step < shape[0]; ++step) {
    const std::string origin = "step " + std::to_string(step + 1) + " in " + file.string();
    Tokens batch = corpus.stored_batch(step);
    require_in_vocabulary(batch.ids, model, origin);
    for (const Index position : batch.position_ids) {
      if (position >= 0 && position < model.max_positions) continue;
      throw Error("typeshard: the 'position_ids' of " + origin + " hold " + std::to_string(position) +
                  ", and the model's context has positions 0 to " + std::to_string(model.max_positions - 1));
    }
    for (const auto* list : {&batch.ids, &batch.labels, &batch.attention_mask, &batch.position_ids})
      checksum.add(*list);
    std::vector<Index>& labels = batch.labels;
    has_target = has_target || labels.empty();
    for (Index at = 0; Index & label : labels) {
      // Nothing predicts a row's first token.
      const bool is_target = at++ % shape[2] > 0 && label != ignored_label;
      has_target = has_target || is_target;
      if (!is_target) label = 0;
    }
    require_in_vocabulary(labels, model, "the 'labels' of " + origin);
  }
  if (!has_target)
    refuse(file, "there is nothing to learn: after each row's first token, all 'labels' are -100, or padding");
  corpus.fingerprint_ = "batches " + typeshard::detail::list_text(shape) + checksum.text();
  return corpus;
}

BatchShape Corpus::shape(BatchShape wanted) const {
  if (!batches_) return {wanted.rows, std::min(wanted.length, tokens())};
  const std::vector<Index> stored = batches_->shape(input_ids);
  return {stored[1], stored[2]};
}

Index Corpus::token(Index index) const {
  const auto at = static_cast<std::size_t>(index);
  return is_wide_ ? text_[2 * at] + Index{65536} * text_[2 * at + 1] : text_[at];
}

// The number of sequences left. Each starts with the last token of the previous one, so that every token is a target.
Index Corpus::windows_from(Index offset, BatchShape shape) const {
  return typeshard::detail::ceil_div(std::max<Index>(tokens() - 1 - offset, 0), shape.length - 1);
}

Index Corpus::steps_left(Index position, BatchShape shape) const {
  if (batches_) return batches_->shape(input_ids)[0] - position;
  return typeshard::detail::ceil_div(windows_from(position, shape), shape.rows);
}

Index Corpus::position_after(Index steps, BatchShape shape) const {
  if (batches_) return steps;
  const Index done = steps * shape.rows;
  const Index pass = windows_from(0, shape);
  return done / pass * (tokens() - 1) + done % pass * (shape.length - 1);
}

Tokens Corpus::batch_at(Index position, BatchShape shape) const {
  Tokens batch{shape};
  if (!batches_) {
    for (Index row = 0; row < shape.rows; ++row) {
      const Index offset = position % (tokens() - 1);
      const Index first = std::min(offset, tokens() - shape.length);
      for (Index i = 0; i < shape.length; ++i) batch.ids.push_back(token(first + i));
      position += std::min(shape.length - 1, tokens() - 1 - offset);
    }
    batch.next = position;
    return batch;
  }
  batch.next = position + 1;
  Tokens all = stored_batch(position);
  if (all.labels.empty()) return all;
  // Drops rows with no target. A pipeline skips micro-batches without one, so such rows would skew the experts' loads.
  for (Index first = 0; first < std::ssize(all.ids); first += shape.length) {
    const auto row = all.labels.begin() + first;
    if (std::count(row + 1, row + shape.length, ignored_label) == shape.length - 1) continue;
    for (const auto list : {&Tokens::ids, &Tokens::labels, &Tokens::attention_mask, &Tokens::position_ids}) {
      const std::vector<Index>& from = all.*list;
      if (!from.empty())
        (batch.*list).insert((batch.*list).end(), from.begin() + first, from.begin() + first + shape.length);
    }
  }
  batch.shape.rows = std::ssize(batch.ids) / shape.length;
  return batch;
}

Tokens Corpus::stored_batch(Index step) const {
  const auto read = [&](const char* name) {
    return batches_->contains(name) ? batches_->rows<Index>(name, step, 1) : std::vector<Index>();
  };
  Tokens batch{shape({}), read(input_ids), read(labels_name), {}, read(positions_name), step + 1};
  if (batches_->contains(mask_name)) {
    batch.attention_mask = read_attention_mask(*batches_, mask_name, step, 1, "step " + std::to_string(step + 1));
  }
  if (batch.labels.empty() && batch.attention_mask.size() + batch.position_ids.size() > 0) {
    batch.labels = implied_labels(batch);
  }
  return batch;
}

void require_unshared(const fs::path& file, const Group& processes) {
  std::string pipe;
  if (struct stat status{}; ::stat(file.c_str(), &status) == 0 && S_ISFIFO(status.st_mode)) {
    char host[256]{};
    ::gethostname(host, sizeof host - 1);
    pipe = std::string(host) + ' ' + std::to_string(status.st_dev) + ' ' + std::to_string(status.st_ino);
  }
  const RankStrings all = processes.all_gather(pipe);
  if (pipe.empty() || std::ranges::count(all.of_rank, all.of_rank[static_cast<std::size_t>(processes.rank)]) == 1)
    return;
  refuse(file, "is a pipe that several ranks would share, so their data would differ; give --text a regular file");
}

}  // namespace lm
