"""Writes a Llama of random weights and its batches, and follows a program that trains it."""

from __future__ import annotations

import json
import math
import random
import time
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sides import Side

SIZES = {"BF16": 2, "F32": 4, "I64": 8}


@dataclass(frozen=True)
class Job:
    """By default, SmolLM2-135M's shape."""

    layers: int = 30
    hidden: int = 576
    ffn: int = 1536
    heads: int = 9
    kv_heads: int = 3
    vocabulary: int = 49152
    rows: int = 4
    tokens: int = 256

    def shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, keys = self.hidden, self.hidden // self.heads * self.kv_heads
        block = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.ffn, hidden),
            "mlp.up_proj": (self.ffn, hidden),
            "mlp.down_proj": (hidden, self.ffn),
        }
        shapes = {"embed_tokens": (self.vocabulary, hidden), "norm": (hidden,)}
        shapes |= {f"layers.{i}.{name}": shape for i in range(self.layers) for name, shape in block.items()}
        return {f"model.{name}.weight": shape for name, shape in shapes.items()}

    def flops(self) -> float:
        """Of one step's products: three for each weight, and seven for causal attention, which repeats its scores."""
        weights = sum(math.prod(shape) for shape in self.shapes().values() if len(shape) == 2)
        return float(self.rows * self.tokens * (6 * weights + 7 * self.layers * self.hidden * self.tokens))

    def write(self, folder: Path, steps: int, dtype: str = "F32") -> None:
        """`dtype` is that of the weights: F32 or BF16."""
        config = {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            "eos_token_id": [],
        }
        (folder / "config.json").write_text(json.dumps(config))
        generator = random.Random(0)
        size = SIZES[dtype]

        def stored(values: Iterable[float]) -> bytes:
            floats = array("f", values).tobytes()
            # A bf16 is the upper half of a float.
            return array("H", floats)[1::2].tobytes() if dtype == "BF16" else floats

        stock = stored(generator.gauss(0, 0.02) for _ in range(1 << 18))

        def weights() -> Iterator[bytes]:
            for shape in self.shapes().values():
                if len(shape) == 1:
                    yield stored([1] * shape[0])
                    continue
                # Each row is a random stretch of the stock, which is far quicker than drawing every value.
                starts = (size * generator.randrange(len(stock) // size - shape[1]) for _ in range(shape[0]))
                yield b"".join(stock[start : start + size * shape[1]] for start in starts)

        write_safetensors(folder / "model.safetensors", dtype, self.shapes(), weights())
        shape = (steps, self.rows, self.tokens + 1)
        ids = array("q", generator.choices(range(self.vocabulary), k=math.prod(shape)))
        write_safetensors(folder / "batches", "I64", {"input_ids": shape}, [ids.tobytes()])


def write_safetensors(path: Path, dtype: str, shapes: dict[str, tuple[int, ...]], data: Iterable[bytes]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * SIZES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 64 + 56)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(data)


class Training(Side):
    """Prints `step N loss X` after each step. It is paused there until the next is asked for."""

    def step(self) -> tuple[float, float]:
        """Its seconds and its loss."""
        start = time.perf_counter()
        self.resume()
        loss = float(self.answer().split()[-1])
        self.pause()
        return time.perf_counter() - start, loss


def start_finetune(name: str, program: str, folder: Path, flags: str, threads: int = 1) -> Training:
    return Training(name, [program, "--model", folder, "--batches", folder / "batches", *flags.split()], 1, threads)
