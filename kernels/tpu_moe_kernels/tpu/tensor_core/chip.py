"""What the TensorCore kernels know of a chip, and the one way they are launched."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from tpu_moe_kernels._jax.pallas_tpu import chip_version_from_device_kind
from tpu_moe_kernels.interface.manual_axes import vary_like, varying_axes
from tpu_moe_kernels.interface.sizes import bits, round_up

LANES = 128
SUBLANES = 8

Ref = Any  # a kernel's view of a block


@functools.cache
def chip_info(device_kind: str) -> pltpu.TpuInfo:
    """JAX's figures for one TensorCore of the chip, which need not be present."""
    version = chip_version_from_device_kind(device_kind)
    if version is None:
        raise ValueError(
            f"device_kind={device_kind!r} is no TPU that JAX {jax.__version__} knows; "
            "pass a device's `device_kind`, such as 'TPU v5p', 'TPU v6e' or 'TPU7x'"
        )
    return pltpu.get_tpu_info_for_chip(version, 2 if version.supports_megacore else 1)


def vmem_limit(chip: pltpu.TpuInfo) -> int:
    """The bytes that Mosaic may use. The rest stays with XLA."""
    return chip.vmem_capacity_bytes * 9 // 10


def vmem_budget(chip: pltpu.TpuInfo) -> int:
    """The bytes that a kernel plans with, which leaves Mosaic room for spills that were not foreseen."""
    return chip.vmem_capacity_bytes * 17 // 20


def row_multiple(dtype: DTypeLike) -> int:
    """The rows that one vector register holds: narrow types stack several in a sublane."""
    return SUBLANES * 32 // bits(dtype)


def precision(dtype: DTypeLike) -> lax.Precision:
    """By default a chip rounds float32 operands to bfloat16."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def block_bytes(rows: int, columns: int, dtype: DTypeLike) -> int:
    """The VMEM that a block takes, in whole vector registers."""
    return round_up(rows, row_multiple(dtype)) * round_up(columns, LANES) * bits(dtype) // 8


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    chip: pltpu.TpuInfo,
    grid: Sequence[int | Array],
    scalars: Sequence[Any] = (),
    inputs: Sequence[tuple[Any, Any]],
    outputs: Sequence[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]],
    scratch: Sequence[Any] = (),
    aliases: dict[int, int] | None = None,
    cost: pl.CostEstimate | None = None,
    in_order: bool = False,
) -> list[Array]:
    """Runs `kernel(*scalars, *inputs, *outputs, *scratch)`.

    Each input and output comes with its `BlockSpec`. `aliases` maps a position in `inputs` to one in
    `outputs`. The first grid axis may be split over cores, unless the steps must run `in_order`.
    """
    operands, in_specs = zip(*inputs, strict=True)
    arguments = (*scalars, *operands)
    axis_type = jax.sharding.ManualAxisType(varying=varying_axes(arguments))
    return pl.pallas_call(
        kernel,
        name=name,
        out_shape=[jax.ShapeDtypeStruct(o.shape, o.dtype, manual_axis_type=axis_type) for o, _ in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=tuple(grid),
            in_specs=list(in_specs),
            out_specs=[spec for _, spec in outputs],
            scratch_shapes=list(scratch),
        ),
        input_output_aliases={
            len(jax.tree.leaves((scalars, operands[:source]))): target
            for source, target in (aliases or {}).items()
        },
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=[
                pltpu.ARBITRARY if axis or in_order else pltpu.PARALLEL for axis in range(len(grid))
            ],
            vmem_limit_bytes=vmem_limit(chip),
        ),
        cost_estimate=cost,
    )(*vary_like(arguments, arguments))
