"""Writes pytorch_blocks.hpp and pytorch.safetensors: MXFP8 blocks whose bytes come from PyTorch's float8 types."""

import math
from pathlib import Path

import torch
from safetensors.torch import save_file

BLOCK = 32
LARGEST = torch.finfo(torch.float8_e4m3fn).max


def exponents(amax: torch.Tensor, rule: str) -> torch.Tensor:
    """The power of two of each block's scale, before it is limited to what E8M0 holds."""
    if rule == "floor":
        return torch.floor(torch.log2(amax.double())) - 8
    return torch.ceil(torch.log2((amax * torch.tensor(1 / LARGEST, dtype=torch.float32)).double()))


def quantise(x: torch.Tensor, rule: str) -> tuple[torch.Tensor, torch.Tensor]:
    power = exponents(x.abs().amax(dim=-1, keepdim=True), rule).clamp(-127, 127)
    scales = torch.exp2(power).float().to(torch.float8_e8m0fnu)
    # PyTorch's conversion gives NaN where MXFP8 saturates. A NaN's sign means nothing.
    scaled = (x.double() / scales.double()).clamp(-LARGEST, LARGEST).float()
    values = torch.where(scaled.isnan(), math.nan, scaled).to(torch.float8_e4m3fn)
    return values, scales.squeeze(-1)


def blocks() -> torch.Tensor:
    torch.manual_seed(8)
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[:-1] + codes[1:]) / 2
    ramp = torch.linspace(-1, 1, BLOCK - 1)
    huge, least_normal = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny

    def after(peak: float, rest: torch.Tensor) -> torch.Tensor:
        return torch.cat([torch.tensor([peak]), rest])

    rows = [
        torch.tensor([0.0, -0.0] * (BLOCK // 2)),
        # Ties among subnormal and normal values, and the floats on either side of them.
        after(448, ties[:31]),
        after(448, -ties[95:]),
        after(448, torch.nextafter(ties[:31], torch.tensor(0.0))),
        after(448, -torch.nextafter(ties[:31], torch.tensor(1.0))),
        # Saturation, and where the rules part.
        *(after(peak, ramp * peak) for peak in [500, 511.99997, 448.00003, 256, 225]),
        # Subnormal floats, and the least scales.
        after(1e-45, ramp * 1e-44),
        *(after(peak, ramp * peak) for peak in [least_normal, 448 * 2.0**-127, 449 * 2.0**-127]),
        after(huge, ramp * huge),
        after(math.inf, ramp * 1e38),
        after(-math.inf, ramp),
        after(math.nan, ramp),
        after(math.inf, torch.where(ramp > 0.9, math.nan, ramp)),
        torch.randn(BLOCK) * torch.exp2(torch.randint(-20, 4, (BLOCK,))),
    ]
    return torch.stack(rows).float()


def literal(name: str, rows: torch.Tensor, digits: int) -> str:
    lines = ["".join(f"{value & (16**digits - 1):0{digits}x}" for value in row) for row in rows.tolist()]
    cut = [line[at : at + 64] for line in lines for at in range(0, len(line), 64)]
    before = "\n    " if len(cut) > 1 else " "
    return f"inline constexpr const char* {name} =" + "".join(f'{before}"{line}"' for line in cut) + ";\n"


def main() -> None:
    x = blocks()
    parts = [
        "// Written by pytorch_blocks.py. Blocks of 32 floats, and their bytes under each rule, in hexadecimal.\n"
        "#pragma once\n",
        "namespace pytorch_blocks {\n",
        literal("inputs", x.view(torch.int32), 8),
    ]
    for rule in ["round_up", "floor"]:
        values, scales = quantise(x, rule)
        parts.append(literal(f"{rule}_values", values.view(torch.uint8), 2))
        parts.append(literal(f"{rule}_scales", scales.view(torch.uint8)[None], 2))
    values, scales = quantise(x, "round_up")
    every = torch.arange(256, dtype=torch.uint8)
    parts.append("// What each byte stands for, as an E4M3 value and as an E8M0 scale.")
    parts.append(literal("e4m3", every.view(torch.float8_e4m3fn).float().view(torch.int32)[None], 8))
    parts.append(literal("e8m0", every.view(torch.float8_e8m0fnu).float().view(torch.int32)[None], 8))
    folder = Path(__file__).parent
    (folder / "pytorch_blocks.hpp").write_text("\n".join([*parts, "}  // namespace pytorch_blocks\n"]), "utf-8")
    stored = {"w": values.reshape(4, -1), "w_scale": scales.reshape(4, -1)}
    save_file(stored, folder / "pytorch.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
