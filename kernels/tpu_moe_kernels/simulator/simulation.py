"""`simulate`: while it is active, the CPU lowering of a TPU kernel is one that runs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from tpu_moe_kernels._jax import simulation as jax_internals
from tpu_moe_kernels.interface.backend import emulated_device
from tpu_moe_kernels.simulator.bits import unwritten
from tpu_moe_kernels.simulator.chips import SPARSE_CORE_CHIPS, Chip, find_chip
from tpu_moe_kernels.simulator.kernel import parse_kernel
from tpu_moe_kernels.simulator.launch import KernelRun, launch
from tpu_moe_kernels.simulator.lowering import check_lowering
from tpu_moe_kernels.simulator.rules import check_sparse_core_kernel
from tpu_moe_kernels.simulator.translate import translate


@dataclass(eq=False)
class Simulation:
    """What one `simulate` block has run."""

    chip: Chip
    allow_rewrites: bool = False
    kernels: list[KernelRun] = field(default_factory=list)
    _errors: list[Exception] = field(default_factory=list, repr=False)


class _Caller:
    """Tells the kernels of one compiled program, which run on XLA's threads, who is calling it.

    Threads and blocks share a compiled program, so its calls take turns.
    """

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self.blocks: list[Simulation] = []  # those around the call, outermost first
        self.errors: list[Exception] = []

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        with _lock:
            # An asyncio task inherits its creator's blocks, and may outlive them.
            blocks = [block for block in _entered_blocks.get() if block in _open_blocks]
        errors = blocks[-1]._errors if blocks else []
        with self._turn:
            self.blocks, self.errors = blocks, errors
            yield
        if errors and not blocks:
            raise errors[0]


class _ThreadSettings(threading.local):
    """Undoes each block's JAX settings last first, though generators and tasks may end in any order."""

    def __init__(self) -> None:
        self.stack: list[tuple[Simulation, contextlib.ExitStack]] = []

    def apply(self, block: Simulation) -> None:
        self.stack.append((block, undo := contextlib.ExitStack()))
        undo.enter_context(emulated_device(block.chip.device))
        undo.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))

    def undo_ended(self) -> None:
        while self.stack and self.stack[-1][0] not in _open_blocks:
            self.stack.pop()[1].close()


_settings = _ThreadSettings()
_entered_blocks: ContextVar[tuple[Simulation, ...]] = ContextVar("entered_blocks", default=())
_open_blocks: set[Simulation] = set()  # of all threads
_lock = threading.Lock()


def active_chip() -> Chip | None:
    """The chip that this thread is simulating, if any."""
    return next((chip for chip in SPARSE_CORE_CHIPS if chip.device == emulated_device.value), None)


@contextlib.contextmanager
def simulate(chip: str, *, allow_rewrites: bool = False) -> Iterator[Simulation]:
    """Runs TPU kernels on the CPU, as on `chip`: "v5p", "v6e" or "v7x".

    A SparseCore kernel that faults gives NaN, and the block raises `KernelFault` as it ends.
    `allow_rewrites` lets kernels write an element of HBM more than once, and read their own writes.
    """
    simulation = Simulation(find_chip(chip, SPARSE_CORE_CHIPS), allow_rewrites)
    with _lock:
        _install_hooks()
        _open_blocks.add(simulation)
        jax_internals.tpu_info_registry["cpu"] = _simulated_tpu_info
    _entered_blocks.set((*_entered_blocks.get(), simulation))
    try:
        _settings.apply(simulation)
        yield simulation
    finally:
        _entered_blocks.set(tuple(block for block in _entered_blocks.get() if block is not simulation))
        with _lock:
            _open_blocks.remove(simulation)
            if not _open_blocks:
                del jax_internals.tpu_info_registry["cpu"]
        _settings.undo_ended()
        # This replaces any error of the block's own, which the faulty kernel's NaN may have caused.
        if simulation._errors:
            raise simulation._errors[0]


def _simulated_tpu_info() -> Any:
    if (chip := active_chip()) is None:
        raise ValueError("This thread has no TPU: `simulate` holds only in the thread that entered it.")
    return chip.info


@functools.cache
def _install_hooks() -> None:
    jax_internals.wrap_calls(_Caller, _Caller.calling)
    for primitive, rule in (
        (jax_internals.mpmd_map_p, _if_it_lowers(_lower_kernel)),
        (jax_internals.pallas_call_p, _if_it_lowers(_lower_to_interpreter)),
        (jax_internals.empty_p, _lower_empty),
    ):
        jax_internals.wrap_cpu_lowering(primitive, functools.partial(_only_when_simulating, rule))


def _only_when_simulating(
    rule: Callable[..., Any], jax_rule: Callable[..., Any], *args: Any, **params: Any
) -> Any:
    return jax_rule(*args, **params) if active_chip() is None else rule(jax_rule, *args, **params)


def _if_it_lowers(rule: Callable[..., Any]) -> Callable[..., Any]:
    def checked(jax_rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
        check_lowering(emulated_device.value, jax_rule, ctx, operands, params)
        return rule(jax_rule, ctx, *operands, **params)

    return checked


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
    caller = jax_internals.attach_to_program(ctx, _Caller)

    def run_on_host(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        blocks, errors = caller.blocks, caller.errors
        try:
            outputs, run = launch(kernel, program, arrays, bool(blocks) and blocks[-1].allow_rewrites)
        except Exception as error:
            # Raising here would leave the other devices of a mesh waiting in their next collective.
            errors.append(error)
            return tuple(unwritten(aval.shape, aval.dtype) for aval in out_avals)
        for block in blocks:
            block.kernels.append(run)
        return tuple(outputs)

    return jax_internals.lower_to_host_call(ctx, run_on_host, operands)
