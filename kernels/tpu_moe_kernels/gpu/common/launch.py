"""The one place where a GPU kernel is launched."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tpu_moe_kernels._jax.mosaic_gpu import without_varying_axes
from tpu_moe_kernels.gpu.common.interpreter import interpreting
from tpu_moe_kernels.interface.manual_axes import vary_like


def launch(
    body: Callable[..., None],
    *operands: Any,
    name: str,
    out_type: Any = (),
    blocks: int,
    warpgroups: int = 1,
    scratch: Mapping[str, Any] | None = None,
) -> Any:
    """Runs `body(*operands, *outputs, **scratch)` on a grid with the axes "block" and "warpgroup".

    Pallas adds no barriers of its own: a warpgroup that reads SMEM which its other threads wrote
    calls `lanes.sync` first.
    """
    call = plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch or {},
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True, reduction_scratch_bytes=128),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpreting() else None,
    )
    with jax.enable_x64(False):
        return vary_like(call(*operands), operands)


def in_place(launch_on: Callable[[Any], Any], arrays: Any) -> Any:
    """`arrays` after `launch_on(refs)` has launched a kernel that overwrites them."""
    # Pallas refuses a ref that varies over a mesh axis, though a kernel only sees its own device's part.
    return vary_like(pl.run_state(launch_on)(jax.tree.map(without_varying_axes, arrays)), arrays)
