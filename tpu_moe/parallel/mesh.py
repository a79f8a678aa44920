"""`Parallel`, and the way from whole arrays to each device's part of them."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from tpu_moe import checks
from tpu_moe_kernels.xla import FP8

Axes = tuple[str, ...]
Tree = TypeVar("Tree")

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

    mesh: Mesh | AbstractMesh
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


def with_auto_axes(parallel: Parallel, function: Callable[..., Any], out_specs: Any, *arguments: Any) -> Any:
    """`function(*arguments)` with no Explicit axes, which refuse to pad, slice or reshard unasked.

    On a mesh that has such axes, the result's type has `out_specs`.
    """
    context = jax.sharding.get_abstract_mesh()
    mesh = context if context.manual_axes else parallel.mesh.abstract_mesh
    if not mesh.explicit_axes:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_specs)(*arguments)


def on_each_device(
    parallel: Parallel, function: Callable[..., Any], in_specs: Any, out_specs: Any, *, check_vma: bool = True
) -> Callable[..., Any]:
    """`shard_map` over every axis, as kernels need it. Call the result inside `with_auto_axes`."""
    mesh: Mesh | AbstractMesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        mesh = parallel.mesh.update(axis_types=(AxisType.Auto,) * len(parallel.mesh.axis_names))
    axes = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    return jax.shard_map(
        function, mesh=mesh, axis_names=axes, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma
    )


def shard_index(axes: Axes) -> Array:
    """This device's position along `axes`, which may be none."""
    return jax.lax.axis_index(axes) if axes else jnp.int32(0)


def pad_rows(array: Array, rows: int, fill: int = 0) -> Array:
    if len(array) == rows:
        return array
    return jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1), constant_values=fill)


def token_split_of(array: Array) -> Parallel | None:
    """Where the tokens of `array[..., columns]` are; None if it is one device's own."""
    is_traced = isinstance(array, jax.core.Tracer)
    sharding = jax.typeof(array).sharding if is_traced else array.sharding
    if not isinstance(sharding, NamedSharding):
        return None
    mesh, context = sharding.mesh, jax.sharding.get_abstract_mesh()
    if mesh.empty or context.manual_axes:
        mesh = context
    free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    if not free or mesh.size == 1:
        return None
    axes = tuple(axis for entry in sharding.spec[: array.ndim - 1] for axis in _names(entry))
    if is_traced and not axes and math.prod(array.shape[:-1]) % mesh.size == 0:
        # A trace cannot see how Auto axes split an array. Splitting it further moves none of it.
        axes = mesh.auto_axes
    return Parallel(mesh, token_axis=axes)


def for_each_token(parallel: Parallel, function: Callable[..., Any], per_token: Any, common: Any) -> Any:
    """`function(per_token, common)` on each device's own tokens, with no collective.

    The first array of `per_token` is `[..., columns]`. The others, and the results, start like it.
    """
    first = jax.tree.leaves(per_token)[0]
    leading, tokens = first.shape[:-1], math.prod(first.shape[:-1])
    rows, spec = tokens + -tokens % parallel.size(parallel.token_axes), P(parallel.token_axes)

    def run(per_token: Any, common: Any) -> Any:
        flat = jax.tree.map(lambda a: pad_rows(a.reshape(tokens, *a.shape[len(leading) :]), rows), per_token)
        results = on_each_device(parallel, function, (spec, P()), spec)(flat, common)
        return jax.tree.map(lambda a: a[:tokens].reshape(*leading, *a.shape[1:]), results)

    return with_auto_axes(parallel, run, P(*jax.typeof(first).sharding.spec[:-1]), per_token, common)


def split_tokens(parallel: Parallel, array: Array, axes: Axes) -> Array:
    """`array[T, ...]` split over `axes`, or whole on each device if they don't divide T."""
    spec = P(axes if len(array) % parallel.size(axes) == 0 else ())
    identity = on_each_device(parallel, lambda part: part, spec, spec)
    return _auto(parallel, identity, spec, array)


def hide_partial_sums(parallel: Parallel, parts: Array) -> Array:
    """`parts[shards, T, H]` as one `[T, H]` array that claims to be the same on every shard, and is not.

    Only a `psum` in a `shard_map` with `check_vma=False` reads it rightly.
    """
    axes = tuple(axis for axis in parallel.token_axes if axis not in parallel.gather_axes)
    spec = P(axes if parts.shape[1] % parallel.size(axes) == 0 else ())
    in_spec = P(parallel.weight_axes, *spec)
    return _auto(
        parallel, on_each_device(parallel, lambda a: a[0], in_spec, spec, check_vma=False), spec, parts
    )


def _auto(parallel: Parallel, function: Callable[[Array], Array], spec: P, array: Array) -> Array:
    return with_auto_axes(parallel, function, explicit_part(parallel, spec), array)


def explicit_part(parallel: Parallel, spec: P, without: Axes = ()) -> P:
    """What an array's type records of `spec`."""
    kept = set(parallel.mesh.explicit_axes) - set(without)
    return P(*(tuple(axis for axis in _names(entry) if axis in kept) for entry in spec))
