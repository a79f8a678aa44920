"""Loads the SparseCore kernels of the released tpu-inference and tokamax wheels.

    pip install --no-deps --target .peers tpu-inference==0.32.0 tokamax==0.0.18

The folder stays off `sys.path`, since one wheel has a top-level `tests`. Neither package's `__init__`
runs, since they import vLLM, flax and more; the kernels' own files need only JAX, 0.11 or later.
"""

import dataclasses
import functools
import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental.pallas import tpu as pltpu

FOLDER = Path(__file__).resolve().parents[1] / ".peers"
INSTALL = "pip install --no-deps --target .peers tpu-inference==0.32.0 tokamax==0.0.18"


class Peer(NamedTuple):
    gather: Callable[..., jax.Array]  # (x, indices, start[1], end[1])
    gather_reduce: Callable[..., jax.Array]  # (x, indices, topk_weights, valid_rows_mask, reduce_group_size)


def installed() -> bool:
    return all((FOLDER / package).is_dir() for package in ("tpu_inference", "tokamax"))


def _load(module: str) -> Any:
    if not installed():
        raise FileNotFoundError(f"The peers' wheels are not in {FOLDER}. Run: {INSTALL}")
    parts = module.split(".")
    for depth in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(FOLDER.joinpath(*parts[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(module)


def _load_tpu_inference(name: str) -> Any:
    sys.modules.setdefault("tpu_inference.logger", mock.Mock())  # it is vLLM's
    return _load(f"tpu_inference.kernels.sparse_core.{name}")


@functools.cache
def tpu_inference() -> Peer:
    """Its v2 kernels. The reduce writes cells more than once, so simulate it with `allow_rewrites`."""
    reduce = _load_tpu_inference("ragged_gather_reduce_v2")
    # It leaves inputs that fit the TensorCore's VMEM to XLA. Told of none, it runs its kernel at any size.
    reduce.pltpu = types.SimpleNamespace(**vars(pltpu))
    reduce.pltpu.get_tpu_info = lambda: dataclasses.replace(pltpu.get_tpu_info(), vmem_capacity_bytes=0)
    return Peer(_load_tpu_inference("ragged_gather_v2").ragged_gather_v2, reduce.ragged_gather_reduce)


def tpu_inference_dense_gather_reduce() -> Callable[..., jax.Array]:
    """`(x, indices, topk_weights[T, K], K)`: its kernel for routes that are all valid."""
    return _load_tpu_inference("dense_gather_reduce").dense_gather_reduce


@functools.cache
def tokamax() -> Peer:
    """Its reduce takes only bfloat16, on 16 lanes."""
    gather, reduce = (
        _load(f"tokamax._src.ops.{name}.pallas_mosaic_tpu_kernel")
        for name in ("ragged_gather", "ragged_gather_reduce")
    )
    return Peer(gather.ragged_gather_pallas, reduce.ragged_gather_reduce)
