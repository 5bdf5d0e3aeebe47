// Reads an attention_mask, which people store as integers, as bool or in floating point.
#pragma once

#include <sstream>
#include <string>
#include <typeshard/safetensors.hpp>
#include <vector>

namespace lm {

// `count` rows from `first` on, as zeros and ones. `origin` says in an error where they are.
inline std::vector<typeshard::Index> read_attention_mask(const typeshard::Safetensors& files, const std::string& name,
                                                         typeshard::Index first, typeshard::Index count,
                                                         const std::string& origin) {
  const auto read = [&]<class T>(T /*type*/) {
    std::vector<typeshard::Index> mask;
    for (const T value : files.rows<T>(name, first, count)) {
      mask.push_back(value == T{1} ? 1 : 0);
      if (value == T{0} || value == T{1}) continue;
      std::ostringstream text;
      text << "typeshard: the '" << name << "' of " << origin << " holds " << value << "; expected 0 or 1";
      throw typeshard::Error(text.str());
    }
    return mask;
  };
  const std::string stored(files.element(name));
  if (stored == "BOOL") return read(bool{});
  return stored.find('F') != std::string::npos ? read(double{}) : read(typeshard::Index{});
}

}  // namespace lm
