"""`Parallel`, and the way from whole arrays to each device's part of them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from tpu_moe import checks
from tpu_moe_kernels.interface.rows import FP8

Axes = tuple[str, ...]
AnyMesh = Mesh | AbstractMesh
Tree = TypeVar("Tree")
Function = TypeVar("Function", bound=Callable[..., Any])

DEFAULT_CHUNK_TOKENS = 8192


@dataclass(frozen=True)
class Parallel:
    """How a layer is spread over a mesh. Each axis is the name of a mesh axis, or a tuple of names.

    Attributes:
        token_axis: Splits the tokens. Where it is an expert or tensor axis too (data-parallel attention),
            tokens are gathered over it, and leave by reduce-scatter.
        expert_axis: Splits the E experts.
        tensor_axis: Splits each expert's I columns.
        reduce: False leaves the sum over the expert and tensor axes to the caller. The result is then
            `[shards, *x.shape]`, with each device's part on that device.
        chunk_tokens: The most tokens that a device works on at once, counted after the gather; 8192 for None.
        gather_dtype: `jnp.float8_e4m3fn` rounds the tokens to fp8 for the gather.
    """

    mesh: AnyMesh
    _: KW_ONLY
    token_axis: str | Axes | None = None
    expert_axis: str | Axes | None = None
    tensor_axis: str | Axes | None = None
    reduce: bool = True
    chunk_tokens: int | None = None
    gather_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | AbstractMesh):
            raise TypeError(f"mesh is a {type(self.mesh).__name__}; pass jax.make_mesh(sizes, names)")
        for field in ("token_axis", "expert_axis", "tensor_axis"):
            given = getattr(self, field)
            names = _names(given)
            if any(name not in self.mesh.axis_names for name in names) or len(set(names)) < len(names):
                raise ValueError(
                    f"{field} is {given!r}; pass one of the mesh's axes {self.mesh.axis_names}, "
                    "or a tuple of distinct ones"
                )
            if isinstance(given, list):
                object.__setattr__(self, field, names)
        if set(_names(self.expert_axis)) & set(_names(self.tensor_axis)):
            raise ValueError(
                f"expert_axis is {self.expert_axis!r} and tensor_axis is {self.tensor_axis!r}; "
                "give each of the two its own mesh axes"
            )
        checks.one_of("reduce", self.reduce, (True, False))
        if self.chunk_tokens is not None:
            checks.count("chunk_tokens", self.chunk_tokens)
        if self.gather_dtype is not None:
            object.__setattr__(
                self, "gather_dtype", checks.dtype_in("gather_dtype", self.gather_dtype, [FP8])
            )

    @property
    def token_axes(self) -> Axes:
        return self._splitting(self.token_axis)

    @property
    def expert_axes(self) -> Axes:
        return self._splitting(self.expert_axis)

    @property
    def tensor_axes(self) -> Axes:
        return self._splitting(self.tensor_axis)

    @property
    def weight_axes(self) -> Axes:
        """The axes along which devices hold different weights, and so different parts of the sum."""
        return self.expert_axes + self.tensor_axes

    @property
    def gather_axes(self) -> Axes:
        """The axes over which tokens are gathered, and results scattered."""
        return tuple(axis for axis in self.token_axes if axis in self.weight_axes)

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def chunks(self, tokens: int) -> tuple[int, int]:
        """How many chunks a batch runs in, and how many tokens each token shard puts into one."""
        own = -(-tokens // self.size(self.token_axes))
        most = max((self.chunk_tokens or DEFAULT_CHUNK_TOKENS) // self.size(self.gather_axes), 1)
        count = max(-(-own // most), 1)
        return count, -(-own // count)

    def sharding(self, *spec: Any) -> NamedSharding:
        return NamedSharding(self.mesh, P(*spec))

    def replicate(self, tree: Tree) -> Tree:
        """`tree` on every device of the mesh. Each process passes the same values."""
        return jax.device_put(tree, self.sharding())

    def _splitting(self, given: str | Axes | None) -> Axes:
        # An axis of one device splits nothing, and would only leave empty collectives in the program.
        return tuple(name for name in _names(given) if self.mesh.shape[name] > 1)


def _names(given: Any) -> Axes:
    return () if given is None else tuple(given) if isinstance(given, tuple | list) else (given,)


def checked(parallel: Any) -> Parallel:
    checks.instance("parallel", parallel, Parallel, "pass tpu_moe.Parallel(mesh, expert_axis=...)")
    manual = set(jax.sharding.get_abstract_mesh().manual_axes)
    if taken := sorted(manual & {*parallel.token_axes, *parallel.weight_axes}):
        raise ValueError(
            f"parallel names the axes {taken}, which an enclosing shard_map has split already; "
            "leave parallel out, pass expert_offset, and sum the results with jax.lax.psum"
        )
    return parallel


def array_on(parallel: Parallel) -> jax.ShapeDtypeStruct:
    """An argument from which `backends.choose` learns the mesh's device."""
    return jax.ShapeDtypeStruct((), jnp.float32, sharding=parallel.sharding())


def with_auto_axes(mesh: AnyMesh, function: Callable[..., Any], out_specs: Any, *arguments: Any) -> Any:
    """`function(*arguments)` with no Explicit axes, which refuse to pad, slice or reshard unasked.

    On a mesh that has such axes, the result's type has `out_specs`.
    """
    context = jax.sharding.get_abstract_mesh()
    mesh = context if context.manual_axes else mesh.abstract_mesh
    if not mesh.explicit_axes:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_specs)(*arguments)


def on_each_device(
    mesh: AnyMesh, function: Callable[..., Any], in_specs: Any, out_specs: Any, *, check_vma: bool = True
) -> Callable[..., Any]:
    """`shard_map` over every axis, as kernels need it. Call the result inside `with_auto_axes`."""
    context = jax.sharding.get_abstract_mesh()
    mesh = context if context.manual_axes else mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    axes = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    return jax.shard_map(
        function, mesh=mesh, axis_names=axes, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma
    )


def shard_index(axes: Axes) -> Array:
    """This device's position along `axes`, which may be none."""
    return jax.lax.axis_index(axes) if axes else jnp.int32(0)


def explicit_part(mesh: AnyMesh, spec: P, without: Axes = ()) -> P:
    """What an array's type records of `spec`."""
    kept = set(mesh.explicit_axes) - set(without)
    return P(*(tuple(axis for axis in _names(entry) if axis in kept) for entry in spec))


def mesh_of(arrays: Any) -> AbstractMesh | None:
    """The mesh in scope, or else that of the arrays; None unless it has axes that are not yet manual."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
        mesh = next((found for found in meshes if not found.empty), mesh)
    return mesh if len(mesh.manual_axes) < len(mesh.axis_names) else None


def visible_spec(array: Any) -> P:
    """How `array` is split, with an entry for each axis. A trace sees only the Explicit mesh axes."""
    sharding = (
        jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    )
    spec = tuple(sharding.spec) if isinstance(sharding, NamedSharding) else ()
    return P(*spec, *[None] * (len(array.shape) - len(spec)))


def _dividing(mesh: AnyMesh, axes: Any, size: int) -> Axes:
    """Those of `axes`, from the first on, that together split `size` evenly."""
    kept: Axes = ()
    for axis in _names(axes):
        if size % mesh.shape[axis] == 0:
            kept, size = (*kept, axis), size // mesh.shape[axis]
    return kept


def _fitted(mesh: AnyMesh, spec: P, shape: tuple[int, ...]) -> P:
    return P(*(_dividing(mesh, entry, size) for entry, size in zip(spec, shape, strict=False)))


def keeping_split(function: Function, *, replicated: bool = False) -> Function:
    """Lets `function(tree, *hashable)`, which is plain JAX, take arrays that Explicit axes split.

    Each result is `replicated`, or split as the first array is along those axes that divide evenly.
    """

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def on_mesh(tree: Any, mesh: AbstractMesh, others: tuple[Any, ...]) -> Any:
        def run(tree: Any) -> Any:
            return function(tree, *others)

        spec = P() if replicated else jax.typeof(jax.tree.leaves(tree)[0]).sharding.spec
        shapes = jax.eval_shape(functools.partial(with_auto_axes, mesh, run, P()), tree)
        return with_auto_axes(mesh, run, jax.tree.map(lambda a: _fitted(mesh, spec, a.shape), shapes), tree)

    @functools.wraps(function)
    def call(tree: Any, *others: Any) -> Any:
        is_on_host = all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(tree))
        mesh = None if is_on_host else mesh_of(tree)
        return on_mesh(tree, mesh, others) if mesh and mesh.explicit_axes else function(tree, *others)

    return call  # type: ignore[return-value]


def on_own_rows(function: Callable[[Any], Any], tree: Any, axes: int) -> Any:
    """`function(tree)`, which treats each index of the arrays' first `axes` axes alone, where they lie."""
    mesh, spec = mesh_of(tree), P(*visible_spec(jax.tree.leaves(tree)[0])[:axes])
    if mesh is None or not (mesh.explicit_axes or any(spec)):
        return function(tree)
    return _on_own_rows(tree, function, mesh, spec)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _on_own_rows(tree: Any, function: Callable[[Any], Any], mesh: AbstractMesh, spec: P) -> Any:
    return with_auto_axes(mesh, on_each_device(mesh, function, spec, spec), explicit_part(mesh, spec), tree)


@dataclass(frozen=True)
class TokenSplit:
    """How a mesh shares out an operation's tokens, whose own axes have the sizes `leading`."""

    mesh: AnyMesh
    leading: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()  # `leading`, or that flattened
    spec: P = P()  # of `shape`  # noqa: RUF009

    def map(
        self,
        function: Callable[..., Any],
        arrays: Sequence[Any],
        per_token: Sequence[int],
        localize: Callable[..., tuple[Any, ...]] | None = None,
    ) -> Any:
        """`function(*arrays)` on each device, with its own part of the `per_token` arguments."""
        axes = tuple(axis for entry in self.spec for axis in _names(entry))

        def arrange(array: Array) -> Array:
            token_axes = len(self.leading) if array.shape[: len(self.leading)] == self.leading else 1
            return array.reshape(*self.shape, *array.shape[token_axes:])

        def on_device(*own: Any) -> Any:
            if localize is not None and axes:
                own = localize(shard_index(axes) * len(own[per_token[0]]), *own)
            return function(*own)

        def run(*arrays: Any) -> Any:
            arranged = (jax.tree.map(arrange, a) if i in per_token else a for i, a in enumerate(arrays))
            in_specs = tuple(self.spec if i in per_token else P() for i in range(len(arrays)))
            results = on_each_device(self.mesh, on_device, in_specs, self.spec)(*arranged)
            if self.shape == self.leading:
                return results
            return jax.tree.map(lambda a: a.reshape(*self.leading, *a.shape[1:]), results)

        if not per_token:
            return with_auto_axes(self.mesh, run, P(), *arrays)
        tokens = jax.typeof(arrays[per_token[0]])
        typed = P(*tokens.sharding.spec[: len(self.leading)])
        out_spec = explicit_part(self.mesh, self.spec) if self.shape == self.leading else typed
        results = with_auto_axes(self.mesh, run, out_spec, *arrays)
        if not any(tokens.sharding.spec[len(self.leading) :]):
            return results
        # Results like the input have their features split as its are.
        return jax.tree.map(
            lambda a: jax.reshard(a, tokens.sharding) if a.shape == tokens.shape else a, results
        )


def token_split(
    arrays: Any, tokens: Any, feature_axes: int = 1, unit: int = 1, parallel: Parallel | None = None
) -> TokenSplit | None:
    """Where the tokens of the array `tokens` are; None if there is no mesh, or no work.

    With no `tokens`, each device does all of the work. Runs of `unit` tokens stay together.
    """
    mesh = mesh_of(arrays) if parallel is None else parallel.mesh
    if mesh is None or tokens is None:
        return None if mesh is None else TokenSplit(mesh)
    if math.prod(tokens.shape) == 0:
        return None
    leading = tokens.shape[: len(tokens.shape) - feature_axes]
    spec, count = visible_spec(tokens)[: len(leading)], math.prod(leading)
    if parallel is None and any(spec):
        return TokenSplit(
            mesh, leading, leading, _fitted(mesh, P(*spec), (*leading[:-1], leading[-1] // unit))
        )
    # A trace cannot see how Auto axes split an array. Splitting it further moves none of it.
    guess = mesh.auto_axes if isinstance(tokens, jax.core.Tracer) else ()
    axes = _dividing(mesh, guess if parallel is None else parallel.token_axes, count // unit)
    return TokenSplit(mesh, leading, (count,), P(axes))
