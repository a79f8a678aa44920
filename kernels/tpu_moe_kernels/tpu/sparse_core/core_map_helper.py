"""Launches a kernel on every vector subcore of the chip's SparseCores.

On JAX 0.10, `pl.core_map` and `pl.kernel` are separate lowerings, and this helper takes `core_map`:
with it XLA overlapped a gather with the sort before it, and tpu-inference served Qwen3.5-397B 8.25%
faster (its pull request 2887). From JAX 0.11.2, `core_map` is deprecated and calls the same code as
`pl.kernel`, so the helper takes `pl.kernel`.

Either way the call aliases no input and has no side effect, which leaves XLA free to move it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from jax.typing import DTypeLike

from tpu_moe_kernels._jax.sparse_core import CORE_MAP_IS_A_LOWERING
from tpu_moe_kernels.tpu.sparse_core.tiling import Chip

LOWERINGS = ("core_map", "kernel") if CORE_MAP_IS_A_LOWERING else ("kernel",)
"""The lowerings that this JAX has. The first is the default."""

_AXES = ("sparse_core", "vector_subcore")
_lowering = jax.make_user_context(LOWERINGS[0])


def use_lowering(name: str) -> AbstractContextManager[None]:
    """Makes the kernels traced in a `with` block take one of `LOWERINGS`. It is part of jit's cache key."""
    if name not in LOWERINGS:
        raise ValueError(f"JAX {jax.__version__} has no lowering {name!r}; choose from {LOWERINGS}.")
    return _lowering(name)


@jax.enable_x64(False)  # a SparseCore has no 64-bit integers, so Python's must trace as int32
def launch(
    body: Callable[..., None],
    operands: Sequence[Array],
    *,
    name: str,
    chip: Chip,
    out_shape: tuple[int, int],
    out_dtype: DTypeLike,
    scratch: Any,
    cost: pl.CostEstimate,
) -> Array:
    """Runs `body(subcore, *operands, out, scratch)` on each subcore, and returns `out`.

    `subcore` counts across the chip. The operands and `out` are refs in HBM, and `scratch` is a pytree
    of VMEM, SMEM and semaphores that each subcore has to itself. XLA's scheduler reads `cost` to
    judge how much TensorCore work the call can overlap.
    """
    mesh = plsc.VectorSubcoreMesh(
        core_axis_name=_AXES[0],
        subcore_axis_name=_AXES[1],
        num_cores=chip.cores,
        num_subcores=chip.subcores // chip.cores,
    )
    # TensorCore tiling lets XLA hand over its arrays with no relayout. Prefix sums, `load_gather` and
    # `pack` need the layout passes off.
    parameters = pltpu.CompilerParams(
        use_tc_tiling_on_sc=True, needs_layout_passes=False, disable_bounds_checks=True
    )
    scratch_types, scratch_tree = jax.tree.flatten(scratch)
    varying = frozenset().union(*(jax.typeof(operand).manual_axis_type.varying for operand in operands))

    def on_subcore(*refs: Any) -> None:
        in_hbm, private = refs[: len(operands) + 1], refs[len(operands) + 1 :]
        body(lax.axis_index(_AXES), *in_hbm, jax.tree.unflatten(scratch_tree, private))

    if _lowering.value == "kernel":
        out_type = jax.ShapeDtypeStruct(
            out_shape,
            out_dtype,
            sharding=jax.typeof(operands[0]).sharding.update(spec=jax.P()),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
        return pl.kernel(
            on_subcore,
            out_type=out_type,
            mesh=mesh,
            scratch_types=scratch_types,
            compiler_params=parameters,
            cost_estimate=cost,
            name=name,
        )(*operands)

    unwritten = lax.pcast(lax.empty(out_shape, out_dtype), tuple(varying), to="varying")
    refs = [jax.new_ref(array) for array in (*operands, unwritten)]
    pl.core_map(
        mesh, scratch_shapes=scratch_types, compiler_params=parameters, cost_estimate=cost, name=name
    )(lambda *private: on_subcore(*refs, *private))
    return jax.freeze(refs[-1])
