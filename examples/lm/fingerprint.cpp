// Computes the checksum of a model's weights, and selects the keys of its config that affect training.
#include "fingerprint.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <vector>

#include "typeshard/io/checksum.hpp"

namespace lm {

std::string weights_fingerprint(const typeshard::TensorFile& files, const Group& ranks) {
  using namespace typeshard::detail;
  using typeshard::Index;
  constexpr Index block_bytes = Index{1} << 20;
  const std::vector<std::string> names = files.names();

  std::set<std::string> versions;
  for (const std::string& name : names) {
    const StoredTensor& tensor = files_of(files).entry(name);
    const FileVersion& version = tensor.version;
    versions.insert(tensor.file + ' ' + std::to_string(version.inode) + ' ' + std::to_string(version.size) + ' ' +
                    std::to_string(version.modified) + '\n');
  }
  std::string identity;
  for (const std::string& version : versions) identity += version;
  const std::vector<std::size_t> copy_of = ranks.all_gather(hexadecimal(checksum_of(identity))).of_rank;
  const std::size_t own_copy = copy_of[to_size(ranks.rank)];
  const Index readers = std::count(copy_of.begin(), copy_of.end(), own_copy);
  const Index own_index = std::count(copy_of.begin(), copy_of.begin() + ranks.rank, own_copy);

  Checksum sum = 0;
  Index block_index = 0;
  std::vector<char> block;
  for (const std::string& name : names) {
    const StoredTensor& tensor = files_of(files).entry(name);
    const Checksum seed = checksum_of(name + ' ' + std::string(tensor.dtype.name) + list_text(tensor.shape));
    for (Index at = 0; at < tensor.bytes; at += block_bytes) {
      if (block_index++ % readers != own_index) continue;
      const InputFile file(tensor.file);
      require_unchanged(file, tensor);
      const Index bytes = std::min(block_bytes, tensor.bytes - at);
      block.assign(to_size(8 * ceil_div(bytes, 8)), 0);
      file.read(tensor.position + at, bytes, block.data());
      sum += checksum_term(seed + checksum_of<std::uint64_t>(block.data(), 0, ceil_div(bytes, 8)), at);
    }
  }

  const RankStrings sums = ranks.all_gather(std::to_string(sum));
  Checksum total = 0;
  for (std::size_t rank = 0; rank < copy_of.size(); ++rank) {
    if (copy_of[rank] == own_copy) total += std::stoull(sums.distinct[sums.of_rank[rank]]);
  }
  return "checksum " + hexadecimal(total);
}

std::string config_fingerprint(const std::filesystem::path& folder) {
  typeshard::detail::Json config = typeshard::detail::read_json(folder / "config.json");
  // finetune rewrites the first five in its output. Whether weights are tied shows in the checkpoint's tensors.
  for (const char* key :
       {"dtype", "torch_dtype", "tie_word_embeddings", "num_nextn_predict_layers", "transformers_weights",
        "_name_or_path", "transformers_version", "use_cache", "bos_token_id", "eos_token_id"}) {
    config.erase(key);
  }
  return config.dump();
}

}  // namespace lm
