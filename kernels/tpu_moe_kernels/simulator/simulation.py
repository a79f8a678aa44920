"""`simulate`: while it is active, the CPU lowering of a TPU kernel is one that runs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from tpu_moe_kernels.simulator import jax_internals
from tpu_moe_kernels.simulator.bits import unwritten
from tpu_moe_kernels.simulator.chips import SPARSE_CORE_CHIPS, Chip, find_chip
from tpu_moe_kernels.simulator.kernel import parse_kernel
from tpu_moe_kernels.simulator.launch import KernelRun, launch
from tpu_moe_kernels.simulator.rules import check_sparse_core_kernel
from tpu_moe_kernels.simulator.translate import translate


@dataclass(eq=False)
class Simulation:
    """What one `simulate` block has run."""

    chip: Chip
    allow_rewrites: bool = False
    kernels: list[KernelRun] = field(default_factory=list)
    _errors: list[Exception] = field(default_factory=list, repr=False)


_chip = jax.make_user_context(None)

# Kernels run on XLA's threads, from executables that outlive a block, so they find the open blocks here.
_open_blocks: list[Simulation] = []
_lock = threading.Lock()


def active_chip() -> Chip | None:
    """The chip that this thread is simulating, if any."""
    return _chip.value


@contextlib.contextmanager
def simulate(chip: str, *, allow_rewrites: bool = False) -> Iterator[Simulation]:
    """Runs TPU kernels on the CPU, as on `chip`: "v5p", "v6e" or "v7x".

    A SparseCore kernel that faults gives NaN, and the block raises `KernelFault` as it ends.
    `allow_rewrites` lets kernels write an element of HBM more than once, and read their own writes.
    """
    simulation = Simulation(find_chip(chip, SPARSE_CORE_CHIPS), allow_rewrites)
    _wrap_lowerings()
    cpu = jax.local_devices(backend="cpu")[0]
    with _lock:
        _open_blocks.append(simulation)
        jax_internals.tpu_info_registry["cpu"] = _simulated_tpu_info
    try:
        with _chip(simulation.chip), jax.default_device(cpu), jax_internals.synchronous_calls():
            yield simulation
    finally:
        with _lock:
            _open_blocks.remove(simulation)
            if not _open_blocks:
                del jax_internals.tpu_info_registry["cpu"]
        # This replaces any error of the block's own, which the faulty kernel's NaN may have caused.
        if simulation._errors:
            raise simulation._errors[0]


def _simulated_tpu_info() -> Any:
    if (chip := active_chip()) is None:
        raise ValueError("This thread has no TPU: `simulate` holds only in the thread that entered it.")
    return chip.info


@functools.cache
def _wrap_lowerings() -> None:
    for primitive, rule in (
        (jax_internals.mpmd_map_p, _lower_kernel),
        (jax_internals.pallas_call_p, _lower_to_interpreter),
        (jax_internals.empty_p, _lower_empty),
    ):
        jax_internals.wrap_cpu_lowering(primitive, functools.partial(_only_when_simulating, rule))


def _only_when_simulating(
    rule: Callable[..., Any], jax_rule: Callable[..., Any], *args: Any, **params: Any
) -> Any:
    return jax_rule(*args, **params) if active_chip() is None else rule(jax_rule, *args, **params)


def _lower_to_interpreter(jax_rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    """TensorCore kernels become plain HLO, which needs no threads and fills unwritten floats with NaN."""
    with jax_internals.ignoring_manual_axes(ctx) as plain_ctx:
        return jax_rule(plain_ctx, *operands, **{**params, "interpret": params["interpret"] or True})


def _lower_empty(jax_rule: Callable[..., Any], ctx: Any, **params: Any) -> Any:
    """`core_map` takes its outputs from `lax.empty`, which on a CPU would hide missing writes as zeros."""
    [aval] = ctx.avals_out
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended) or aval.dtype.itemsize > 4:
        return jax_rule(ctx, **params)
    return mlir.lower_fun(lambda: [jnp.full(aval.shape, unwritten((), aval.dtype))])(ctx)


def _lower_kernel(jax_rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    kernel = parse_kernel(params, len(operands))
    if kernel is None:
        return _lower_to_interpreter(jax_rule, ctx, *operands, **params)
    program, out_avals = translate(kernel), ctx.avals_out
    check_sparse_core_kernel(kernel)

    def run_on_host(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        with _lock:
            blocks = list(_open_blocks)
        try:
            outputs, run = launch(kernel, program, arrays, bool(blocks) and blocks[-1].allow_rewrites)
        except Exception as error:
            if not blocks:
                raise
            # Raising here would leave the other devices of a mesh waiting in their next collective.
            blocks[-1]._errors.append(error)
            return tuple(unwritten(aval.shape, aval.dtype) for aval in out_avals)
        for block in blocks:
            block.kernels.append(run)
        return tuple(outputs)

    return jax_internals.lower_to_host_call(ctx, run_on_host, operands)
