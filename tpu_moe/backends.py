"""Which kernels run, and why.

The TPU and Hopper packages import Pallas, which is slow to load, so they are imported only when used.
"""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractDevice, AbstractMesh
from jax.typing import DTypeLike

from tpu_moe import checks
from tpu_moe.gradients import sums
from tpu_moe.transforms import NO_GRADIENT, Operation
from tpu_moe_kernels.backend import Backend, Step
from tpu_moe_kernels.operands import Weight
from tpu_moe_kernels.xla import XlaBackend

Result = TypeVar("Result")

BACKENDS = (None, "tpu", "hopper", "xla")
VERSIONS = ("v1", "v2")
DEFAULT_VERSION = "v2"
VERSION_VARIABLES = {"gather": "RAGGED_GATHER_VERSION", "gather_reduce": "RAGGED_GATHER_REDUCE_VERSION"}

_chosen_versions = jax.make_user_context(())  # (kernel, version) pairs


@contextmanager
def kernel_versions(*, gather: str | None = None, gather_reduce: str | None = None) -> Iterator[None]:
    """Picks "v1" or "v2" of each SparseCore kernel inside the block, over the environment variables.

    The choice is part of jit's cache key, so it reaches functions that are already jitted.
    """
    given = {"gather": gather, "gather_reduce": gather_reduce}
    chosen = {kernel: version for kernel, text in given.items() if (version := parse_version(kernel, text))}
    with _chosen_versions(tuple(sorted((dict(_chosen_versions.value) | chosen).items()))):
        yield


def parse_version(name: str, text: str | None) -> str | None:
    """ "v1", "v2", or None for unset."""
    version = (text.strip().lower() or None) if isinstance(text, str) else text
    if version is not None and version not in VERSIONS:
        raise ValueError(f"{name} is {text!r}; use 'v1' or 'v2', or leave it unset")
    return version


def _version(kernel: str, keywords: dict[str, str | None]) -> str:
    variable = VERSION_VARIABLES[kernel]
    return (
        parse_version("version", keywords.get(kernel))
        or dict(_chosen_versions.value).get(kernel)
        or parse_version(variable, os.environ.get(variable))
        or DEFAULT_VERSION
    )


def simulate(chip: str, **options: Any) -> AbstractContextManager[Any]:
    """Makes calls on a CPU take the TPU path of "v5p", "v6e" or "v7x".

    `with simulate("v7x") as run:` leaves each SparseCore kernel that ran, with its HBM traffic, in
    `run.kernels`. The options are those of `tpu_moe_kernels.simulator.simulate`.
    """
    from tpu_moe_kernels import simulator

    return simulator.simulate(chip, **options)


@dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str


def choose(
    name: str | None, operations: Sequence[str], dtype: DTypeLike, arguments: Any, **versions: str | None
) -> Choice:
    """The back end for `operations` (methods of `Backend`) on activations of `dtype`.

    A named back end runs its kernels or raises. With no name, XLA takes what the device's own refuses.
    """
    checks.one_of("backend", name, BACKENDS)
    settings = {f"{kernel}_version": _version(kernel, versions) for kernel in VERSION_VARIABLES}
    if name == "xla":
        return Choice(XlaBackend(), "backend='xla' was asked for")

    native = _native_choice(arguments, settings)
    if name not in (None, native.backend.name):
        other_way = ", run under tpu_moe.simulate('v7x')," if name == "tpu" else ""
        raise ValueError(
            f"backend is {name!r}, but {native.reason}; use such a device{other_way} or pass backend=None"
        )
    refusal = next(filter(None, (native.backend.refusal(operation, dtype) for operation in operations)), None)
    if refusal is None:
        return native
    if name is not None:
        raise ValueError(
            f"backend is {name!r}, but {refusal}; pass backend=None or 'xla', or use another dtype"
        )
    return Choice(XlaBackend(), f"{native.reason}, but {refusal}")


def _native_choice(arguments: Any, tpu_settings: dict[str, Any]) -> Choice:
    # A package that nobody has imported cannot have a context open.
    simulator = sys.modules.get("tpu_moe_kernels.simulator")
    if simulator is not None and (chip := simulator.active_chip()) is not None:
        return Choice(
            _tpu_backend(chip.device_kind, tpu_settings), f"a {chip.device_kind} is being simulated"
        )

    device = _device(arguments)
    reason = f"the device is {device.device_kind}"
    if device.platform == "tpu":
        return Choice(_tpu_backend(device.device_kind, tpu_settings), reason)
    if device.platform != "cpu" or "tpu_moe_kernels.hopper" in sys.modules:
        from tpu_moe_kernels import hopper

        if hopper.interpreting():
            return Choice(hopper.backend_for(device), "the Hopper kernels are being interpreted")
        if device.platform != "cpu":
            unavailable = hopper.unavailable_reason(device)
            if unavailable is None:
                return Choice(hopper.backend_for(device), reason)
            reason += f" ({unavailable})"
    return Choice(XlaBackend(), reason)


def _tpu_backend(device_kind: str, settings: dict[str, Any]) -> Backend:
    from tpu_moe_kernels.tpu import TpuBackend

    return TpuBackend(device_kind=device_kind, **settings)


def _device(arguments: Any) -> Any:
    """The first known of: the mesh's device, that of concrete arguments, JAX's default."""
    if (device := jax.sharding.get_abstract_mesh().abstract_device) is not None:
        return device
    for leaf in jax.tree.leaves(arguments):
        sharding = (
            jax.typeof(leaf).sharding
            if isinstance(leaf, jax.core.Tracer)
            else getattr(leaf, "sharding", None)
        )
        mesh = getattr(sharding, "mesh", None)
        if isinstance(mesh, AbstractMesh):
            if mesh.abstract_device is not None:
                return mesh.abstract_device
        elif sharding is not None:
            return next(iter(sharding.device_set))
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


@contextmanager
def _tracing(backend: Backend, arrays: Any) -> Iterator[None]:
    """What an operation is traced inside. A caller's strict promotion rules are meant for their own code."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        _naming_the_chip(backend, arrays),
    ):
        yield


def _naming_the_chip(backend: Backend, arrays: Any) -> AbstractContextManager[Any]:
    """Pallas looks for the TPU in the context's mesh and in the default device, but not in the arguments."""
    device = _device(arrays)
    is_named = jax.sharding.get_abstract_mesh().abstract_device is not None
    if (
        backend.name != "tpu"
        or is_named
        or not isinstance(device, AbstractDevice)
        or device.platform != "tpu"
    ):
        return nullcontext()
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


def unpack(owner: str, weight: Weight) -> Weight:
    """The plain form of a weight that the back end `owner` packed."""
    if owner == "tpu":
        from tpu_moe_kernels.tpu import TpuBackend

        return TpuBackend.unpack(weight)
    if owner == "hopper":
        from tpu_moe_kernels.hopper import HopperBackend

        return HopperBackend.unpack(weight)
    return weight


def compiled(
    name: str,
    *,
    rule: Callable[..., Any] | None = None,
    backward: Callable[..., Any] | None = None,
    per_token: Sequence[str] = (),
    transformed: bool = False,
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Jits `function(backend, *arrays, **options)`, with the back end and the options static.

    Equal calls, such as a model's identical layers, are then traced and lowered once.

    Args:
        rule: Its `transforms.Rule`, which also takes the back end first and the options last.
        backward: In place of a `rule` whose forward pass is the function itself. It takes
            `(backend, wanted, result, *arrays, **options)`, and returns the rule's `backward`.
        per_token: Those of `transforms.Operation`, by name.
        transformed: Lets JAX differentiate and batch the function's own code, which must then reach
            kernels only through other operations.
    """

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        parameters = inspect.signature(function).parameters
        positions = [list(parameters).index(argument) - 1 for argument in per_token]

        def usual_rule(backend: Backend, wanted: Any, *arrays: Any, **options: Any) -> tuple[Result, Any]:
            assert backward is not None
            result = function(backend, *arrays, **options)
            return result, backward(backend, wanted, result, *arrays, **options)

        own_rule = rule if backward is None else usual_rule

        def call(backend: Backend, *arrays: Any, **options: Any) -> Result:
            run: Callable[..., Result] = functools.partial(function, backend, **options)
            if not transformed:
                gradient = (
                    NO_GRADIENT if own_rule is None else functools.partial(own_rule, backend, **options)
                )
                context = functools.partial(_tracing, backend)
                run = Operation(name, *sums.accepting_held(run, gradient), positions, context)
            # Under shard_map, kernels then see operands that all vary over the same axes.
            with _tracing(backend, arrays):
                varied = sums.varied(arrays, arrays)
                return run(*(sums.plain(varied) if transformed else varied))

        call.__name__ = call.__qualname__ = name
        options = [p.name for p in parameters.values() if p.kind is p.KEYWORD_ONLY]
        return jax.jit(call, static_argnums=0, static_argnames=options)

    return decorate


class Explanation(str):
    """The text that `explain` returns, with its parts as attributes."""

    backend: str
    reason: str
    steps: tuple[Step, ...]

    @staticmethod
    def of(choice: Choice, function: Callable[..., Any], *arrays: Any, **options: Any) -> "Explanation":
        """Traces a `compiled` function, and lists the steps that its back end reports."""
        steps: list[Step] = []
        backend = dataclasses.replace(choice.backend, listener=lambda step: steps.append(step))
        jax.eval_shape(functools.partial(function, backend, **options), *arrays)

        width = max((len(step.kernel) for step in steps), default=0)
        lines = [f"  {step.kernel:{width}}  {step.detail}".rstrip() for step in steps]
        text = Explanation("\n".join([f"Back end: {backend.name}, since {choice.reason}", *lines]))
        text.backend, text.reason, text.steps = backend.name, choice.reason, tuple(steps)
        return text
