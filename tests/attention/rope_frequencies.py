"""Prints rope_frequencies.hpp: the frequencies that transformers computes for the settings of rope_test.cpp.

Run it with ATEN_CPU_CAPABILITY=default: PyTorch's vectorised pow is sometimes a unit off in its last place.
"""

from typing import Any

from transformers import LlamaConfig  # type: ignore[import-not-found, unused-ignore]
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding  # type: ignore[import-not-found, unused-ignore]

HEAD_DIM = 24
CONTEXT = "original_max_position_embeddings"
SETTINGS: list[dict[str, Any]] = [
    {"rope_type": "default", "rope_theta": 1e5},
    {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0},
    {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        CONTEXT: 8192,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    },
    {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, CONTEXT: 32768},
    {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, CONTEXT: 4096, "mscale": 1.0, "mscale_all_dim": 0.707},
    {
        "rope_type": "yarn",
        "rope_theta": 1.5e5,
        "factor": 32.0,
        CONTEXT: 4096,
        "truncate": False,
        "attention_factor": 1.25,
    },
]


def main() -> None:
    print("// Written by rope_frequencies.py. Each row is a setting's amplitude, and then its frequencies.")
    print(f"#pragma once\n\ninline constexpr float transformers_rope[][{HEAD_DIM // 2 + 1}] = {{")
    for setting in SETTINGS:
        longest = int(setting.get(CONTEXT, 1) * setting.get("factor", 1))
        arguments: dict[str, Any] = {
            "head_dim": HEAD_DIM,
            "rope_parameters": setting,
            "max_position_embeddings": longest,
        }
        rope: Any = LlamaRotaryEmbedding(LlamaConfig(**arguments))
        print("{" + ", ".join(f"{value:.8e}F" for value in [rope.attention_scaling, *rope.inv_freq.tolist()]) + "},")
    print("};")


if __name__ == "__main__":
    main()
