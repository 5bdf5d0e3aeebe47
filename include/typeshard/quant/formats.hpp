// The list of formats.
#pragma once

#include <cstdint>
#include <iterator>
#include <string>

#include "typeshard/quant/formats/fp8.hpp"
#include "typeshard/quant/formats/iq4_nl.hpp"
#include "typeshard/quant/formats/mxfp4.hpp"
#include "typeshard/quant/formats/mxfp8.hpp"
#include "typeshard/quant/formats/plain.hpp"
#include "typeshard/quant/formats/q4_0.hpp"
#include "typeshard/quant/formats/q4_1.hpp"
#include "typeshard/quant/formats/q5_0.hpp"
#include "typeshard/quant/formats/q5_1.hpp"
#include "typeshard/quant/formats/q5_k.hpp"
#include "typeshard/quant/formats/q6_k.hpp"
#include "typeshard/quant/formats/q8_0.hpp"
#include "typeshard/quant/quant_type.hpp"

namespace typeshard::detail::quant {

// In the order of QuantType.
inline constexpr const Format* formats[] = {&q8_0,  &q4_0,      &q4_1,      &q5_0,       &q5_1,
                                            &q4_k,  &q5_k,      &q6_k,      &iq4_nl,     &mxfp4,
                                            &mxfp8, &fp8_block, &plain_f16, &plain_bf16, &plain_f32};
static_assert(std::size(formats) == static_cast<std::size_t>(QuantType::f32) + 1);

// Of those that pass the test.
TYPESHARD_COLD inline std::string names_of_formats(bool (*test)(const Format&)) {
  std::string names;
  for (const Format* format : formats) {
    if (test(*format)) append(names, {names.empty() ? "" : ", ", format->name});
  }
  return names;
}

TYPESHARD_COLD inline const Format& format_to_quantize(QuantType type, const CallSite& site) {
  const auto index = static_cast<std::size_t>(type);
  if (index >= std::size(formats)) fail(site, {"the value is no QuantType"});
  if (formats[index]->quantize != nullptr) return *formats[index];
  fail(site, {formats[index]->name, " is only read from files; tensors can be quantised to ",
              names_of_formats([](const Format& format) { return format.quantize != nullptr; })});
}

}  // namespace typeshard::detail::quant
