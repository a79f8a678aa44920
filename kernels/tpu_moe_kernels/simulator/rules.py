"""The hardware's rules that lowering to Mosaic does not check, tested from shapes alone."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params
from jax.sharding import AbstractMesh

from tpu_moe_kernels._jax.simulation import inputs_of, location
from tpu_moe_kernels.interface.sizes import round_up
from tpu_moe_kernels.simulator.alignment import TILE_COLUMNS, TILE_ROWS, alignment_demands
from tpu_moe_kernels.simulator.bits import bit_width
from tpu_moe_kernels.simulator.chips import targeting, trace_for_chip
from tpu_moe_kernels.simulator.errors import HardwareRuleError
from tpu_moe_kernels.simulator.kernel import Kernel, parse_kernel
from tpu_moe_kernels.simulator.refs import Space, is_ref, parse_dma, space_of

_SEMAPHORE_WORDS = {pltpu.ChipVersion("7x"): 59}
"""The semaphores that a vector subcore has room for, on the chips for which a figure is published."""


@dataclass(frozen=True)
class CheckedKernel:
    """A kernel that keeps the rules."""

    name: str
    on_sparse_core: bool
    vmem_bytes: int  # at its peak, on one subcore or TensorCore
    vmem_budget: int
    semaphores: int  # at their peak, likewise


def check_hardware_rules(fn: Callable[..., Any], *args: Any, chip: str | AbstractMesh) -> list[CheckedKernel]:
    """Lists the kernels that `fn(*args)` calls on `chip`, or raises `HardwareRuleError`.

    Nothing runs, so `args` may hold `ShapeDtypeStruct`s of any size. `chip` is a name or a `chip_mesh`.
    """
    with targeting(chip):
        return list(_check_calls(trace_for_chip(fn, *args, chip=chip).jaxpr))


def _check_calls(jaxpr: Any) -> Iterator[CheckedKernel]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "pallas_call":
            yield _check_pallas_call(eqn)
        elif eqn.primitive.name not in ("mpmd_map", "core_map"):
            for body in jaxprs_in_params(eqn.params):
                yield from _check_calls(body)
        elif kernel := parse_kernel(eqn.params, len(eqn.invars)):
            variables = [*kernel.arguments, *(var for *_, eqn in kernel.equations() for var in eqn.outvars)]
            yield check_sparse_core_kernel(kernel, [*_unused_operands(kernel), *_float16(variables)])


def check_sparse_core_kernel(kernel: Kernel, other_violations: Iterable[str] = ()) -> CheckedKernel:
    """The rules on VMEM, semaphores and DMAs, without which a simulation would mean nothing."""
    in_vmem = functools.partial(_vmem_bytes, tiled=kernel.tensor_core_tiling)
    vmem_bytes, semaphores = (
        size(kernel.scratch) + _scoped_peak(kernel.body, kernel.bodies, size)
        for size in (in_vmem, _semaphores)
    )
    violations = list(other_violations)
    room = _SEMAPHORE_WORDS.get(pltpu.get_tpu_info().chip_version, math.inf)
    if kernel.on_vector_subcores and semaphores > room:
        violations.append(
            f"too many semaphores: it holds {semaphores}, with those of its pipelines, and a subcore has "
            f"{room}; use fewer buffers, or share a semaphore among DMAs that are awaited together"
        )
    for *enclosing, eqn in kernel.equations():
        if eqn.primitive.name == "dma_start":
            violations += (
                violation + location(*enclosing, eqn) for violation in _dma_violations(eqn, kernel)
            )
    return _verdict(
        CheckedKernel(kernel.name, True, vmem_bytes, kernel.hardware.vmem_capacity_bytes, semaphores),
        violations,
    )


def _check_pallas_call(eqn: JaxprEqn) -> CheckedKernel:
    body, grid = eqn.params["jaxpr"], eqn.params["grid_mapping"]
    vmem_bytes, semaphores = (
        size(body.invars[grid.slice_scratch_ops])
        + _scoped_peak(body, lambda e: jaxprs_in_params(e.params), size)
        for size in (functools.partial(_vmem_bytes, tiled=True), _semaphores)
    )
    for block in grid.block_mappings:
        aval = block.block_aval
        if aval.memory_space is None or space_of(aval) is Space.VMEM:
            mode: pl.Buffered | None = block.pipeline_mode
            copies = 1 if block.has_trivial_window() else 2 if mode is None else mode.buffer_count
            vmem_bytes += copies * _padded_bytes(aval, tiled=True)
    capacity = pltpu.get_tpu_info().vmem_capacity_bytes
    limit = getattr(eqn.params["compiler_params"], "vmem_limit_bytes", None) or capacity
    violations = list(_float16(body.invars))
    if limit > capacity:
        violations.append(f"vmem_limit_bytes is {limit:,}, and the chip has {capacity:,}")
    name = eqn.params["name"] or body.debug_info.func_name
    return _verdict(CheckedKernel(name, False, vmem_bytes, min(limit, capacity), semaphores), violations)


def _verdict(kernel: CheckedKernel, violations: list[str]) -> CheckedKernel:
    if kernel.vmem_bytes > kernel.vmem_budget:
        violations.append(
            f"VMEM over budget: it needs {kernel.vmem_bytes:,} bytes, with padding and pipeline buffers, "
            f"and has {kernel.vmem_budget:,}; use smaller blocks"
        )
    if violations:
        listed = "".join(f"\n- {violation}" for violation in dict.fromkeys(violations))
        raise HardwareRuleError(f"Kernel {kernel.name!r} breaks the chip's rules:{listed}")
    return kernel


def _padded_bytes(aval: Any, tiled: bool) -> int:
    major, (rows, columns) = aval.shape[:-2], (1, 1, *aval.shape)[-2:]
    packing = 32 // bit_width(aval.dtype)
    if not tiled:
        return math.prod(major) * rows * round_up(columns, 8 * packing) * 4 // packing
    if len(aval.shape) < 2:
        return round_up(columns, TILE_COLUMNS * packing) * 4 // packing
    # An array of few rows gets the lowest tile that holds them.
    tile_rows = max(packing, min(TILE_ROWS, pl.next_power_of_2(rows)))
    return math.prod(major) * round_up(rows, tile_rows) * round_up(columns, TILE_COLUMNS) * 4 // packing


def _vmem_bytes(variables: Iterable[Any], tiled: bool) -> int:
    return sum(
        _padded_bytes(v.aval, tiled) for v in variables if is_ref(v) and space_of(v.aval) is Space.VMEM
    )


def _semaphores(variables: Iterable[Any]) -> int:
    return sum(
        math.prod(v.aval.shape) for v in variables if is_ref(v) and space_of(v.aval) is Space.SEMAPHORE
    )


def _scoped_peak(
    jaxpr: Any, bodies: Callable[[JaxprEqn], Iterable[Any]], size: Callable[[Iterable[Any]], int]
) -> int:
    """The largest `size` of what the scopes inside `jaxpr` hold at one time."""
    peak = held = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "empty_ref":
            held += size(eqn.outvars)
        inner = max((_scoped_peak(body, bodies, size) for body in bodies(eqn)), default=0)
        if eqn.primitive.name == "run_scoped":
            inner += size(inputs_of(eqn.params["jaxpr"])[len(eqn.invars) :])
        peak = max(peak, held + inner)
    return peak


def _unused_operands(kernel: Kernel) -> Iterator[str]:
    used = {atom for eqn in kernel.body.eqns for atom in eqn.invars if isinstance(atom, Var)}
    for i, var in enumerate(kernel.arguments[: kernel.num_operands]):
        if var not in used and i not in kernel.aliases:
            yield f"unused operand: with operand {i} unread, some runtimes' DMAs return zeros; do not pass it"


def _float16(variables: Iterable[Any]) -> Iterator[str]:
    if any(getattr(var.aval, "dtype", None) == np.float16 for var in variables):
        yield "float16: it lowers, but chips may refuse it; use bfloat16, or bitcast it outside the kernel"


def _dma_violations(eqn: JaxprEqn, kernel: Kernel) -> Iterator[str]:
    dma = parse_dma(eqn)
    if dma.is_indirect and bit_width(dma.source.dtype) != 32:
        yield f"indirect DMA of {dma.source.dtype}: it moves only 32-bit elements, so bitcast the reference"
    if eqn.params["add"] and dma.target.space is Space.HBM:
        yield "scatter-add to HBM: accumulate in VMEM and write each element once"
    for demand in alignment_demands(dma, kernel):
        constants = [term for term in demand.terms if isinstance(term, int)]
        if len(constants) == len(demand.terms) and (violation := demand.violation(sum(constants))):
            yield violation
