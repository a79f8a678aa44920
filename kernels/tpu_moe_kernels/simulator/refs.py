"""References as kernels write them: a root, and the slices and casts applied to it."""

import enum
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn, Literal, Var

from tpu_moe_kernels._jax.simulation import AbstractRef, TransformedRef
from tpu_moe_kernels.simulator.bits import bit_width
from tpu_moe_kernels.simulator.errors import UnsupportedKernelError

Scalar = int | Var


class Space(enum.Enum):
    HBM = enum.auto()
    VMEM_SHARED = enum.auto()
    VMEM = enum.auto()
    SMEM = enum.auto()
    SEMAPHORE = enum.auto()

    @property
    def is_shared(self) -> bool:
        """Whether several subcores can reach it, which they do only by DMA."""
        return self in (Space.HBM, Space.VMEM_SHARED)


def space_of(aval: Any) -> Space:
    """Where a reference lives. One that does not say is an operand, in HBM."""
    space = getattr(aval.memory_space, "memory_space", aval.memory_space)
    name = getattr(space, "name", "HBM")
    return Space.__members__.get("VMEM" if name == "DEFAULT" else name, Space.HBM)


def is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, AbstractRef)


class Window(NamedTuple):
    start: Scalar
    size: Scalar
    stride: int = 1


class Index(NamedTuple):
    dims: tuple[Scalar | Window, ...]


class Bitcast(NamedTuple):
    dtype: np.dtype


class Reshape(NamedTuple):
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Ref:
    root: Var
    space: Space
    shape: tuple[Scalar, ...]
    dtype: Any
    steps: tuple[Index | Bitcast | Reshape, ...] = ()
    rows: "Ref | Var | None" = None  # an indirect DMA's indices into the major dimension
    ignored_row: int | None = None


def parse_ref(ref: Any, transforms: Any = ()) -> Ref:
    """Reads a variable or a `TransformedRef` over variables, with further `transforms`."""
    if isinstance(ref, TransformedRef):
        return parse_ref(ref.ref, (*ref.transforms, *transforms))
    if not isinstance(ref, Var):
        raise UnsupportedKernelError("a choice between references is not modelled")
    aval: Any = ref.aval
    parsed = Ref(ref, space_of(aval), aval.shape, aval.dtype)
    for transform in transforms:
        parsed = _apply(parsed, transform)
    return parsed


def _apply(ref: Ref, transform: Any) -> Ref:
    match type(transform).__name__:
        case "NDIndexer":
            return _index(ref, list(transform.indices))
        case "BitcastTransform":
            dtype = np.dtype(transform.dtype)
            shape: Any = list(ref.shape)
            if bit_width(dtype) != bit_width(ref.dtype):
                shape[-2] = shape[-2] * bit_width(ref.dtype) // bit_width(dtype)
            return replace(ref, shape=tuple(shape), dtype=dtype, steps=(*ref.steps, Bitcast(dtype)))
        case "ReshapeTransform":
            return replace(ref, shape=transform.shape, steps=(*ref.steps, Reshape(transform.shape)))
        case other:
            raise UnsupportedKernelError(f"a reference with a {other} is not modelled")


def _index(ref: Ref, indices: list[Any]) -> Ref:
    if indices and type(indices[0]).__name__ == "Indices":
        ref, indices[0] = replace(ref, ignored_row=indices[0].ignored_value), indices[0].values
    if indices and _is_vector(rows := indices[0]):
        in_memory = isinstance(rows, TransformedRef) or is_ref(rows)
        ref, indices[0] = replace(ref, rows=parse_ref(rows) if in_memory else rows), None
    dims: list[Scalar | Window] = []
    for index, size in zip(indices, ref.shape, strict=True):
        if index is None:
            dims.append(Window(0, size))
        elif isinstance(index, pl.Slice):
            dims.append(Window(_scalar(index.start), _scalar(index.size), index.stride))
        elif _is_vector(index):
            raise UnsupportedKernelError("only the major dimension can be indexed by a vector")
        else:
            dims.append(_scalar(index))
    shape = tuple(dim.size for dim in dims if isinstance(dim, Window))
    if len(shape) == len(dims) and dims == [Window(0, size) for size in ref.shape]:
        return ref
    return replace(ref, shape=shape, steps=(*ref.steps, Index(tuple(dims))))


def _is_vector(index: Any) -> bool:
    return isinstance(index, TransformedRef) or (isinstance(index, Var) and index.aval.shape != ())  # type: ignore[attr-defined]


def _scalar(atom: Any) -> Scalar:
    return atom if isinstance(atom, Var) else int(atom.val if isinstance(atom, Literal) else atom)


class Dma(NamedTuple):
    """The operands of a `dma_start` or a `dma_wait`."""

    source: Ref
    target: Ref
    target_semaphore: Ref | None
    source_semaphore: Ref | None
    is_remote: bool

    @property
    def is_indirect(self) -> bool:
        return self.source.rows is not None or self.target.rows is not None

    @property
    def dense_side(self) -> Ref:
        """A side whose shape is that of the data moved."""
        return self.target if self.target.rows is None else self.source


def parse_dma(eqn: JaxprEqn) -> Dma:
    source, target, *semaphores, device = eqn.params["tree"].unflatten(eqn.invars)
    on_target, on_source = (None if ref is None else parse_ref(ref) for ref in semaphores)
    return Dma(parse_ref(source), parse_ref(target), on_target, on_source, device is not None)
