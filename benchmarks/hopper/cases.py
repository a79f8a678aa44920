"""The cases that the Hopper benchmarks time, and what those benchmarks share."""

import argparse
import contextlib
import fcntl
import functools
import importlib.metadata
import json
import multiprocessing
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from tpu_moe.benchmarking import Workload
from tpu_moe.cli import outputs
from tpu_moe.shapes import LayerShape

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
RESULTS = Path(__file__).resolve().parent / "results"
MODELS = ("Qwen3-30B-A3B", "Qwen3.5-397B-A17B", "DeepSeek-V3", "Mixtral-8x7B")
TOKENS = (1, 16, 128, 1024, 8192)
WEIGHTS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"format": "fp8", "activation_dtype": jnp.float8_e4m3fn},
    "int4": {"format": "int4"},
    "f16": {"dtype": jnp.float16},
    "fp8 weights only": {"format": "fp8"},
    "int8": {"format": "int8"},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
}
ROUTINGS: dict[str, dict[str, Any]] = {
    "uniform": {},
    "Zipf": {"skew": 1.0},
    "the same experts": {"skew": 1000.0},
    "grouped": {"router": {"score": "sigmoid", "groups": (8, 4), "scale": 2.5}},
}


@dataclass(frozen=True)
class Series:
    """One set of weights, at several token counts."""

    model: str
    weights: str
    tokens: tuple[int, ...] = TOKENS
    shards: int = 1
    routing: str = "uniform"

    @property
    def workload(self) -> Workload:
        shape = LayerShape.from_file(CONFIGS / f"{self.model}.json")
        return Workload(shape, shards=self.shards, **WEIGHTS[self.weights], **ROUTINGS[self.routing])

    def result(self, tokens: int, **figures: Any) -> dict[str, Any]:
        return vars(self) | {"tokens": tokens} | figures


MAIN = [Series(model, weights) for weights in ("bf16", "fp8", "int4") for model in MODELS]
MAIN += [Series("Qwen3.5-397B-A17B", weights, TOKENS[1:], shards=8) for weights in ("bf16", "fp8")]

# The cost model was not fitted to any of these.
WIDE = [
    Series("gpt-oss-120b", "mxfp4", (1, 48, 3000)),
    Series("Granite-3.1-1B-A400M", "bf16", (1, 48, 3000)),
    Series("GLM-4.5-Air", "bf16", (2, 300, 3000)),
    Series("Llama-4-Scout", "bf16", (2, 300, 3000)),
    Series("Qwen3-30B-A3B", "bf16", (2, 7, 48, 300, 3000)),
    Series("Qwen3-30B-A3B", "bf16", (32768, 81920)),
    Series("Qwen3-30B-A3B", "bf16", (128, 8192), routing="Zipf"),
    Series("Qwen3-30B-A3B", "bf16", (128, 8192), routing="the same experts"),
    Series("DeepSeek-V3", "fp8", (1, 128), routing="grouped"),
    *(Series("Qwen3-30B-A3B", name, (1, 128, 8192)) for name in ("f16", "fp8 weights only", "int8", "nvfp4")),
]


def calls_in_chain(tokens: int) -> int:
    """For the stand-alone operations."""
    return 32 if tokens <= 16 else 8


@contextlib.contextmanager
def gpu_to_itself() -> Iterator[None]:
    """Series compile side by side, in processes of their own, and take turns to run."""
    with open(Path(tempfile.gettempdir()) / "tpu_moe_benchmark.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def for_each_series(measure: Callable[[Any], list[dict[str, Any]]], series: Sequence[Any]) -> Iterator[Any]:
    # A process for each series gives its GPU memory back when it ends.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for results in pool.map(measure, series):
            yield from results


def results_file(text: str) -> Path:
    """The type of `--json`, which refuses a file that `save` must not or cannot write."""
    try:
        outputs.check("it", Path(text), functools.partial(outputs.is_report, ("card", "results")))
    except (ValueError, OSError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return Path(text)


def save(path: Path | None, results: list[dict[str, Any]], packages: Sequence[str] = ("jax",)) -> None:
    if path is not None:
        card = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
        header = {"card": card.strip()} | {name: importlib.metadata.version(name) for name in packages}
        rows = ",\n".join(f"  {json.dumps(result)}" for result in results)
        outputs.write(path, f'{json.dumps(header)[:-1]}, "results": [\n{rows}\n]}}\n'.encode())
