"""Counts the HBM bytes of the layer's two matmuls on a TPU, beside JAX's megablox. It needs no TPU.

    python -m benchmarks.tensor_core_traffic [--model Qwen3.5-397B-A17B] [--chip v7x] [--shards 8]

Each kernel is traced at full size. Its own grid and index maps are then evaluated for a random routing,
and a block counts whenever its index differs from the last step's, which is when Pallas's pipeline moves
it. These are counts, not times.
"""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm as megablox_gmm
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from tpu_moe.shapes import LayerShape
from tpu_moe_kernels.interface.operands import Epilogue
from tpu_moe_kernels.interface.sizes import bits, round_up
from tpu_moe_kernels.interface.weight import Weight
from tpu_moe_kernels.simulator.chips import ALL_CHIPS, find_chip
from tpu_moe_kernels.tpu.tensor_core.gmm import gmm
from tpu_moe_kernels.tpu.tensor_core.gmm_plan import plan_gmm

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
DTYPE = jnp.bfloat16


@dataclass(frozen=True)
class Traffic:
    weights: int
    rows: int  # read and written

    @property
    def total(self) -> int:
        return self.weights + self.rows


def count(function: Callable[..., Any], *arrays: Any, group_sizes: np.ndarray) -> Traffic:
    """The traffic of the one kernel in `function(*arrays, group_sizes)`. Only the arrays' shapes matter."""
    traced = jax.make_jaxpr(function)(*arrays, group_sizes)
    known = [None] * (len(traced.in_avals) - 1) + [jnp.asarray(group_sizes)]
    call, operands = _run_up_to_kernel(traced, known)
    mapping = call.params["grid_mapping"]
    values = iter(operands)
    grid = [size if isinstance(size, int) else int(next(values)) for size in mapping.grid]
    scalars = [next(values) for _ in range(mapping.num_index_operands)]
    steps = np.indices(grid, np.int32).reshape(len(grid), -1)

    weights = rows = 0
    for block in mapping.block_mappings:
        array = block.array_aval
        shape = np.array([1 if isinstance(d, pl.Squeezed) else d.block_size for d in block.block_shape])
        indices = np.stack(_block_indices(block.index_map_jaxpr, steps, scalars), axis=1)
        moved = indices[np.append(True, (indices[1:] != indices[:-1]).any(axis=1))]
        size = int(np.minimum(shape, array.shape - moved * shape).prod(axis=1).sum()) * bits(array.dtype) // 8
        if array.ndim == 3:
            weights += size
        else:
            rows += size
    return Traffic(weights, rows)


def _block_indices(index_map: Any, steps: np.ndarray, scalars: Sequence[jax.Array]) -> list[jax.Array]:
    def at(step: jax.Array) -> list[jax.Array]:
        return jaxpr_as_fun(index_map)(*step, *map(jax.new_ref, scalars))

    return jax.jit(lambda steps: jax.lax.map(at, steps))(steps.T)


def _run_up_to_kernel(closed: Any, arguments: Sequence[Any]) -> tuple[JaxprEqn, list[Any]]:
    """The `pallas_call` and its operands. None stands for any value that depends on the large arrays."""
    variables = (*closed.jaxpr.constvars, *closed.jaxpr.invars)
    values = dict(zip(variables, (*closed.consts, *arguments), strict=True))
    for eqn in closed.jaxpr.eqns:
        inputs = [v.val if isinstance(v, Literal) else values.get(v) for v in eqn.invars]
        if eqn.primitive.name == "pallas_call":
            return eqn, inputs
        if all(value is not None for value in inputs):
            results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
            results = results if eqn.primitive.multiple_results else [results]
            values.update(zip(eqn.outvars, results, strict=True))
        elif eqn.primitive.name == "jit":
            return _run_up_to_kernel(eqn.params["jaxpr"], inputs)
    raise ValueError("the function calls no Pallas kernel")


def compare(
    chip: str, rows: int, depth: int, width: int, parts: int, group_sizes: np.ndarray
) -> dict[str, Traffic]:
    """One matmul of `parts` fused weights. Megablox has no activation, so it writes every part."""
    groups, itemsize = len(group_sizes), bits(DTYPE) // 8
    rhs = jax.ShapeDtypeStruct((groups, depth, parts * width), DTYPE)
    matrix = jax.ShapeDtypeStruct((groups, depth, width), DTYPE)
    weights = (Weight(values=matrix, depth=depth, width=width),) * parts  # type: ignore[arg-type]
    epilogue = Epilogue(DTYPE, jnp.multiply if parts == 2 else None)
    plan = plan_gmm(
        groups, weights, epilogue, chip=find_chip(chip, ALL_CHIPS).info, rows=rows, lhs_dtype=DTYPE
    )
    assert plan is not None
    # The ring of three buffers fetches the same blocks as the pipeline, but has no index map to count.
    plan = replace(plan, tiles=replace(plan.tiles, weight_buffers=2))

    def megablox(*tiling: int) -> Traffic:
        lhs = jax.ShapeDtypeStruct((round_up(rows, tiling[0]), depth), DTYPE)
        function = functools.partial(megablox_gmm, preferred_element_type=DTYPE, tiling=tiling)
        return count(function, lhs, rhs, group_sizes=group_sizes)

    lhs = jax.ShapeDtypeStruct((rows, depth), DTYPE)
    return {
        "minimum": Traffic(
            int(np.count_nonzero(group_sizes)) * math.prod(rhs.shape[1:]) * itemsize,
            int(group_sizes.sum()) * (depth + width) * itemsize,
        ),
        "ours": count(
            functools.partial(gmm, epilogue=epilogue, plan=plan), lhs, weights, group_sizes=group_sizes
        ),
        "megablox, default tiles": megablox(128, 128, 128),
        "megablox, our tiles": megablox(plan.tiles.rows, plan.tiles.depth, parts * plan.tiles.columns),
    }


def random_group_sizes(shape: LayerShape, tokens: int, shards: int, skew: float = 0.0) -> np.ndarray:
    """The first shard's rows per expert. An expert's popularity is its rank to the power `-skew`."""
    rng = np.random.default_rng(0)
    scores = rng.gumbel(size=(tokens, shape.num_experts)) - skew * np.log1p(np.arange(shape.num_experts))
    ids = np.argpartition(-scores, shape.top_k - 1, axis=1)[:, : shape.top_k]
    return np.bincount(ids.ravel(), minlength=shape.num_experts)[: shape.num_experts // shards].astype("i4")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="Qwen3.5-397B-A17B", choices=[p.stem for p in CONFIGS.iterdir()])
    parser.add_argument("--chip", default="v7x", choices=[chip.name for chip in ALL_CHIPS])
    parser.add_argument("--shards", type=int, default=8, help="expert shards, of which one is counted")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 1024, 8192, 65536])
    parser.add_argument("--skew", type=float, default=0.0, help="the exponent of a Zipf routing")
    options = parser.parse_args(arguments)
    shape = LayerShape.from_file(CONFIGS / f"{options.model}.json")

    print(
        f"MiB moved by both matmuls: {options.model}, bfloat16, {options.chip}, 1 of {options.shards} shards"
    )
    for index, tokens in enumerate(options.tokens):
        sizes = random_group_sizes(shape, tokens, options.shards, options.skew)
        first = compare(options.chip, tokens * shape.top_k, shape.hidden, shape.intermediate, 2, sizes)
        second = compare(options.chip, tokens * shape.top_k, shape.intermediate, shape.hidden, 1, sizes)
        if index == 0:
            print("tokens", *(f"{name:>24}" for name in first))
        print(f"{tokens:6}", *(f"{(first[n].total + second[n].total) / 2**20:24,.0f}" for n in first))


if __name__ == "__main__":
    main()
