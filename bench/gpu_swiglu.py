#!/usr/bin/env python3
"""Prints the seconds that PyTorch takes on one GPU for the SwiGLU block of gpu.cpp, at the same sizes."""

import importlib
import statistics
import time

TOKENS, HIDDEN, FFN = 4096, 4096, 14336
CALLS, ROUNDS = 20, 11


def main() -> None:
    # By name, so that checking this file's types does not need PyTorch.
    torch = importlib.import_module("torch")
    functional = torch.nn.functional
    x, scale, gate_up, down = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 0.02
        for shape in ((TOKENS, HIDDEN), (HIDDEN,), (2 * FFN, HIDDEN), (HIDDEN, FFN))
    )
    samples = []
    with torch.inference_mode():
        for _ in range(ROUNDS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                gate, up = functional.linear(functional.rms_norm(x, (HIDDEN,), scale, 1e-5), gate_up).chunk(2, dim=-1)
                torch.add(x, functional.linear(functional.silu(gate) * up, down))
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) / CALLS)
    print(statistics.median(samples))


if __name__ == "__main__":
    main()
