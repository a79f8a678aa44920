"""What the simulator needs of JAX's lowering and dispatch."""

import contextlib
import importlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax._src import callback, config, dispatch, source_info_util
from jax._src.interpreters import mlir, pxla
from jax._src.lax.lax import empty_p
from jax._src.lib.mlir import ir
from jax._src.pallas.mosaic import pipeline
from jax._src.pallas.mpmd import mpmd_map_p
from jax._src.pallas.pallas_call import pallas_call_p
from jax._src.state.types import AbstractRef, TransformedRef
from jax.extend.core import JaxprEqn, Primitive

__all__ = ["AbstractRef", "TransformedRef", "empty_p", "mpmd_map_p", "pallas_call_p"]

Attachment = TypeVar("Attachment")

_BEFORE_0_11 = jax.__version_info__ < (0, 11)

# `pltpu.get_tpu_info` looks here for a device kind that it does not know.
tpu_info_registry: dict[str, Callable[[], Any]] = importlib.import_module(
    "jax._src.pallas.mosaic.tpu_info" if _BEFORE_0_11 else "jax._src.tpu_info"
).registry


def wrap_cpu_lowering(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Lowers `primitive` for CPUs by `rule(jax_rule, ctx, *operands, **params)`."""
    entry = mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings[primitive]
    mlir.register_lowering(
        primitive, lambda *args, **params: rule(entry.rule, *args, **params), "cpu", inline=entry.inline
    )


def lower_for_tpu_and_discard(
    jax_rule: Callable[..., Any], ctx: Any, operands: Sequence[Any], params: Mapping[str, Any]
) -> None:
    """Applies a lowering rule as for a TPU, in a module of its own, while a CPU program is being lowered."""
    program = ctx.module_context
    scratch = mlir.ModuleContext(
        platforms=("tpu",),
        backend=program.backend,
        axis_context=program.axis_context,
        keepalives=[],
        channel_iterator=itertools.count(1),
        host_callbacks=[],
        lowering_parameters=program.lowering_parameters,
        context=program.context,
    )
    with scratch.ip:
        types = [operand.type for operand in operands]
        stand_ins = ir.Operation.create("builtin.unrealized_conversion_cast", results=types).results
        jax_rule(ctx.replace(module_context=scratch, platforms=None, const_lowering={}), *stand_ins, **params)


def lower_to_host_call(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Lowers to a call of `function` on NumPy arrays.

    `jax.pure_callback` would hand over JAX arrays, and making those needs a thread of the pool
    that the callbacks of a `shard_map` may all be holding.
    """
    sharding = callback._callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out)
    results, _, _ = callback.emit_python_callback(
        ctx,
        function,
        None,
        operands,
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=False,
        returns_token=False,
        sharding=sharding,
    )
    return results


def attach_to_program(ctx: Any, kind: type[Attachment]) -> Attachment:
    """The one `kind()` of the program that is being lowered. Its executable keeps it."""
    if (attachment := _find(kind, ctx.module_context.keepalives)) is None:
        ctx.module_context.add_keepalive(attachment := kind())
    return attachment


def wrap_calls(kind: type[Attachment], around: Callable[[Attachment], AbstractContextManager[None]]) -> None:
    """Runs each call of a program with such an attachment to its end, inside `around(attachment)`.

    The caller's thread enters `around`, also for a cached or ahead-of-time call: JAX dispatches from C++
    only what it finds to be its own `ExecuteReplicated`.
    """
    build_jax_call = pxla.UnloadedMeshExecutable.build_unsafe_call

    def build_call(executable: Any) -> Callable[..., Any]:
        jax_call = build_jax_call(executable)
        if (attachment := _find(kind, executable.keepalive)) is None:
            return jax_call

        def call(*arguments: Any) -> Any:
            with around(attachment):
                results = jax_call(*arguments)
                # The results are not enough to wait for: a program that only updates a ref has none.
                for device in executable.xla_executable.local_devices():
                    dispatch.runtime_tokens.output_runtime_tokens[device].block_until_ready()
            return results

        return call

    pxla.UnloadedMeshExecutable.build_unsafe_call = build_call  # type: ignore[method-assign, assignment]


def _find(kind: type[Attachment], candidates: Sequence[Any]) -> Attachment | None:
    return next((candidate for candidate in candidates if isinstance(candidate, kind)), None)


@contextlib.contextmanager
def ignoring_manual_axes(ctx: Any) -> Iterator[Any]:
    """Gives `ctx` without `check_vma`'s types, which JAX's interpreter does not keep consistent."""

    def plain(avals: Sequence[Any]) -> list[Any]:
        return [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in avals]

    with config._check_vma(False):
        yield ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))


def expand_pipeline(eqn: JaxprEqn, axes: Mapping[str, int]) -> Any:
    """The loop of DMAs that Mosaic's lowering puts in place of an `emit_pipeline` equation."""
    if _BEFORE_0_11:
        raise NotImplementedError("jax_use_emit_pipeline_primitive needs JAX 0.11; turn it off")
    with eqn.ctx.manager, config._check_vma(False):
        return pipeline.emit_pipeline_to_jaxpr(
            [atom.aval for atom in eqn.invars],
            grid_names=tuple(axes),
            grid_sizes=tuple(axes.values()),
            **eqn.params,
        )


def inputs_of(jaxpr: Any) -> list[Any]:
    """The variables that an equation's operands bind, for an open or a closed jaxpr."""
    inner = jaxpr.jaxpr if _BEFORE_0_11 and hasattr(jaxpr, "consts") else jaxpr
    return [*inner.constvars, *inner.invars]


def location(*enclosing: JaxprEqn) -> str:
    """A message's suffix: the line of the innermost equation that the user's code made."""
    lines = [line for eqn in enclosing if (line := source_info_util.summarize(eqn.source_info))]
    return f", at {lines[-1]}" if lines else ""
