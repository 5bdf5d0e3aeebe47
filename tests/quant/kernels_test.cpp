// Tests the CPU's kernels for quantised weights, of each instruction set, against the scalar decoding.
#include <doctest/doctest.h>

#include <cmath>
#include <random>
#include <vector>

#include "typeshard/quant/cpu.hpp"
#include "typeshard/quant/formats.hpp"

#ifndef TYPESHARD_TEST_CUDA
namespace {

namespace cpu = typeshard::detail::cpu;
namespace quant = typeshard::detail::quant;
using typeshard::Index;

constexpr Index weight_rows = 70, first_row = 3, outputs = 61, groups = 3, length = groups * 32 - 9;

// Any codes, and scales of a byte that is moderate in every type.
struct RandomPanels {
  explicit RandomPanels(const quant::Encoding& e) {
    std::mt19937 random(5);
    const int words = e.bits * 64, record = words + 128;
    for (int g = 0; g < groups; ++g) {
      places.push_back(
          {{g == 0 ? 0 : g * 32 - 9, std::int16_t(g == 0 ? 9 : 0), 32}, g * record, g * record + words + 64});
    }
    panels = {e, groups, groups * record, places.data(), nullptr};
    for (Index i = 0; i < (weight_rows + 15) / 16 * panels.panel_bytes; ++i) {
      const bool is_code = i % record < words && e.bits <= 8;
      const unsigned moderate = e.scales == quant::Scales::e8m0 ? 0x7cU : 0x38U;
      const auto byte = std::uint8_t(is_code ? random() : moderate + random() % 6);
      bytes.push_back(std::byte(e.codes == quant::Codes::e4m3 && byte % 128 == 127 ? 0 : byte));
    }
    panels.data = bytes.data();
  }

  std::vector<quant::GroupPlace> places;
  std::vector<std::byte> bytes;
  quant::Panels panels{};
};

std::vector<float> product(const quant::Panels& b, const std::vector<float>& x, Index rows, cpu::ByteDots dots) {
  const cpu::PanelKernel kernel = cpu::panel_kernel_for<>(dots, b.encoding, rows == 1);
  std::vector<cpu::PlainGroup> prepared(std::size_t(rows + 8) * groups);
  std::vector<cpu::UnpackedGroup<32>> unpacked(2 * groups);
  std::vector<float> y(std::size_t(rows * outputs));
  const cpu::PrepareRows<float> a{b, x.data(), rows, length, kernel.tile_rows, prepared.data()};
  cpu::dispatch<cpu::PrepareRows<float>>(&a, Index{0}, (rows - 1) / kernel.tile_rows + 1);
  const cpu::PanelProduct p{b,        first_row, first_row + outputs, a.out,          rows, nullptr,
                            y.data(), outputs,   kernel.unpack,       unpacked.data()};
  kernel.run(&p);
  return y;
}

TEST_CASE("every instruction set multiplies every format's panels, with the same bits for one row and for many") {
  std::vector<cpu::ByteDots> kinds{cpu::best_byte_dots(), cpu::ByteDots::portable};
  if (kinds[0] >= cpu::ByteDots::avx2)
    kinds.insert(kinds.end(), {cpu::ByteDots::avx2, cpu::byte_dots_for(cpu::Isa::avx2)});
  // Rounding keeps these, with any offset. One row has only the largest, which would overflow a narrow sum.
  std::vector<float> x;
  for (Index i = 0; i < 11 * length; ++i) {
    const Index row = i / length, level = i % 8 == 0 || row == 1 ? 254 : (i % 8 == 1 ? 0 : i * 37 % 255);
    x.push_back(float(level - (row == 1 ? 0 : row * 25)));
  }
  for (const quant::Format* format : quant::formats) {
    CAPTURE(std::string(format->name));
    const RandomPanels b(format->encoding);
    const std::vector<float> best = product(b.panels, x, 11, kinds[0]);
    for (const cpu::ByteDots kind : kinds) {
      const std::vector<float> y = product(b.panels, x, 11, kind), first = product(b.panels, x, 1, kind);
      Index wrong = 0;
      for (Index j = 0; j < outputs; ++j) {
        float w[length];
        for (Index g = 0; g < groups; ++g) quant::decode_columns(b.panels, first_row + j, g, w);
        for (Index i = 0; i < 11; ++i) {
          double sum = 0, size = 0;
          for (Index k = 0; k < length; ++k) {
            sum += double(w[k]) * x[std::size_t(i * length + k)];
            size += std::abs(w[k]) * 127.0;
          }
          wrong += std::abs(y[std::size_t(i * outputs + j)] - sum) <= 1e-6 * size ? 0 : 1;
        }
      }
      CHECK(wrong == 0);
      CHECK(std::equal(first.begin(), first.end(), y.begin()));
      // x86-64's baseline has no fused multiply-add.
      CHECK((kind == cpu::ByteDots::portable || y == best));
    }
  }
}

}  // namespace
#endif
