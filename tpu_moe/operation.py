"""`Operation`: a function over a back end's kernels that works under jit, grad, vmap and any mesh."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
from jax.sharding import AbstractMesh

from tpu_moe import gradient_sums, mesh
from tpu_moe._jax.primitive import Call
from tpu_moe.mesh import Parallel, TokenSplit
from tpu_moe_kernels.interface.backend import Backend
from tpu_moe_kernels.xla import XlaBackend


class Operation:
    """`function(backend, *arrays, **options)`, jitted with the back end and the options static.

    Equal calls, such as a model's identical layers, are then traced and lowered once. On a mesh, each device
    calls `function` on its own tokens, with all of every other argument.

    Args:
        per_token: The arguments that start with the token axes, as the results do. The first sets those.
        feature_axes: How many axes of that first argument follow the token axes.
        any_token_axes: Whether `function` takes any number of token axes, so that `vmap` may add one.
        localize: `localize(first, *arrays)` gives the arguments of a device whose tokens start at `first`.
        unit: The option that says how many neighbours along the token axis must stay on one device.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        per_token: Sequence[str] = (),
        feature_axes: int = 1,
        any_token_axes: bool = False,
        localize: Callable[..., tuple[Any, ...]] | None = None,
        unit: str | None = None,
    ) -> None:
        parameters = inspect.signature(function).parameters
        self._name, self.function, self._passes = name, function, dict[str, Callable[..., Any]]()
        self._per_token = [list(parameters).index(argument) - 1 for argument in per_token]
        self._feature_axes, self._localize, self._unit = feature_axes, localize, unit
        self._batched = self._per_token if any_token_axes else []

        def call(backend: Backend, split: TokenSplit | None, *arrays: Any, **options: Any) -> Any:
            run = functools.partial(self._on_one_device, backend, options)
            return run(*arrays) if split is None else split.map(run, arrays, self._per_token, self._localize)

        call.__name__ = call.__qualname__ = name
        options = [p.name for p in parameters.values() if p.kind is p.KEYWORD_ONLY]
        self._jitted = jax.jit(call, static_argnums=(0, 1), static_argnames=options)

    def define_gradient(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """The two passes of `Call`. Each also takes the back end first, and the options last."""
        self._passes = {"forward": forward, "backward": backward}

    def __call__(
        self, backend: Backend, *arrays: Any, parallel: Parallel | None = None, **options: Any
    ) -> Any:
        """`parallel` says where the tokens are, which a trace cannot see on Auto axes."""
        tokens = arrays[self._per_token[0]] if self._per_token else None
        unit = options[self._unit] if self._unit else 1
        split = mesh.token_split(arrays, tokens, self._feature_axes, unit, parallel)
        return self._jitted(backend, split, *arrays, **options)

    def _on_one_device(self, backend: Backend, options: dict[str, Any], *arrays: Any) -> Any:
        passes: dict[str, Any] = {"function": self.function, **self._passes}
        call = Call(
            name=self._name,
            **{name: functools.partial(function, backend, **options) for name, function in passes.items()},  # type: ignore[arg-type]
            batched=self._batched,
            context=functools.partial(tracing, backend),
            export_error=self._export_error(backend),
            has_kernels=not isinstance(backend, XlaBackend),
        )
        # Under shard_map, kernels then see operands that all vary over the same axes.
        with tracing(backend):
            return call(*gradient_sums.varied(arrays, arrays))

    def _export_error(self, backend: Backend) -> str | None:
        if not (isinstance(backend, XlaBackend) and backend.is_fallback):
            return None
        return (
            f"tpu_moe.{self._name} would be exported for an accelerator with no kernel, since "
            f"{backend.reason}; export it inside jax.sharding.use_abstract_mesh(mesh), where the mesh's "
            "abstract_device names a chip that has kernels, or pass backend='xla'"
        )


def operation(name: str, **settings: Any) -> Callable[[Callable[..., Any]], Operation]:
    return lambda function: Operation(name, function, **settings)


@contextmanager
def tracing(backend: Backend) -> Iterator[None]:
    """What an operation is traced inside. A caller's strict promotion rules are meant for their own code.

    Pallas compiles for the device of the context's mesh, or else for the default one, and never for that
    of the arguments. So a chip that is neither is named in a mesh with no axes.
    """
    is_unnamed = backend.device is not None and jax.sharding.get_abstract_mesh().empty
    naming = AbstractMesh((), (), abstract_device=backend.device)
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.sharding.use_abstract_mesh(naming) if is_unnamed else nullcontext(),
    ):
        yield
