// How a training run is laid out on its ranks, and the flags that say so.
#pragma once

#include <CLI/CLI.hpp>
#include <vector>

#include "settings.hpp"

namespace lm {

struct TrainingOptions {
  Index pp = 1;
  Index dp = 1;
  Index cp = 1;
  Index tp = 1;
  bool fsdp = false;
  bool recompute = false;
  bool bf16 = false;

  // `most` ranks along one axis.
  void add_to(CLI::App& app, Index most) {
    const CLI::Range ranks(Index{1}, most);
    app.add_option("--dp", dp, "Ranks that split the batch; under mpirun, all that the other axes leave")
        ->check(ranks)
        ->capture_default_str();
    app.add_option("--tp", tp, "Ranks that split each layer")->check(ranks)->capture_default_str();
    app.add_flag("--fsdp", fsdp, "Split weights, gradients and optimiser state along dp too");
    app.add_flag("--recompute", recompute, "Keep only each block's input, and run it again for the backward pass");
    app.add_flag("--bf16", bf16, "Compute in bf16, over fp32 master weights");
  }

  // Of the axes of a `World`.
  std::vector<Index> sizes() const { return {pp, dp, cp, tp}; }
};

}  // namespace lm
