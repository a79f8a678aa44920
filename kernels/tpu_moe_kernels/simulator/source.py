"""Builds the Python source that a kernel is translated to, and counts its instructions."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from tpu_moe_kernels._jax.simulation import AbstractRef
from tpu_moe_kernels.simulator.bits import bit_width


class Value(NamedTuple):
    """An expression for a jaxpr's value."""

    code: str
    aval: Any
    varies: bool = False  # it has leading axes, for the iterations of loops that run at once

    @property
    def is_native(self) -> bool:
        """Whether it is a Python int or bool. All other values are NumPy's, and references are `View`s."""
        return not self.varies and has_native_type(self.aval)


def has_native_type(aval: Any) -> bool:
    return not isinstance(aval, AbstractRef) and aval.shape == () and aval.dtype in (np.int32, np.bool_)


class NeedsOrder(Exception):
    """The iterations of an enclosing loop cannot run at once."""


class Source:
    def __init__(self, lanes: int) -> None:
        self.lines: list[tuple[str, tuple[JaxprEqn, ...]]] = []
        self.constants: dict[str, Any] = {}
        self.values: dict[Var, Value] = {}  # of the jaxpr being translated
        self.enclosing: tuple[JaxprEqn, ...] = ()  # down to the equation being translated
        self.batch_sizes: list[str] = []  # of the enclosing loops that run at once
        self._lanes, self._indent, self._names = lanes, 0, itertools.count()
        self._counts: Counter[str] = Counter()

    def name(self) -> str:
        return f"v{next(self._names)}"

    def constant(self, value: Any) -> str:
        self.constants[name := self.name()] = value
        return name

    def emit(self, line: str) -> None:
        self.lines.append((" " * self._indent + line, self.enclosing))

    def assign(self, expression: str) -> str:
        self.emit(f"{(name := self.name())} = {expression}")
        return name

    def move(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """Assigns all at once, as a loop's carry needs."""
        codes = [self.as_numpy(s) if t.varies else s.code for t, s in zip(targets, sources, strict=True)]
        if codes:
            self.emit(f"{', '.join(target.code for target in targets)} = {', '.join(codes)}")

    def read(self, atom: Any) -> Value:
        if isinstance(atom, Var):
            return self.values[atom]
        if not isinstance(atom, Literal):  # a number that JAX keeps in an equation's parameters
            return Value(repr(int(atom)), np.int32(0))
        array = np.asarray(atom.val).astype(atom.aval.dtype)  # type: ignore[attr-defined]
        return Value(f"({array.item()})" if has_native_type(atom.aval) else self.constant(array), atom.aval)

    def as_numpy(self, value: Value) -> str:
        return f"{np.dtype(value.aval.dtype)}_({value.code})" if value.is_native else value.code

    def from_numpy(self, expression: str, aval: Any, varies: bool) -> Value:
        is_native = has_native_type(aval) and not varies
        return Value(self.assign(f"{expression}.item()" if is_native else expression), aval, varies)

    def uniform(self, value: Value) -> str:
        """The code of a value that must be the same in all the iterations that are running."""
        if value.varies:
            raise NeedsOrder
        return value.code if value.is_native else f"int({value.code})"

    def require_order(self) -> None:
        if self.batch_sizes:
            raise NeedsOrder

    def count(self, *avals: Any) -> None:
        """Counts one operation: a scalar instruction, or one for each register of its largest vector."""
        vectors = [aval for aval in avals if aval.shape]
        if vectors:
            bits = max(math.prod(aval.shape) * bit_width(aval.dtype) for aval in vectors)
            self._counts["vector"] += -(-bits // (32 * self._lanes))
        else:
            self._counts["scalar"] += 1

    def flush_counts(self) -> None:
        for kind, count in self._counts.items():
            self.emit(f"{kind} += {' * '.join([str(count), *self.batch_sizes])}")
        self._counts = Counter()

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(header)
        outer, self._counts = self._counts, Counter()
        self._indent += 1
        try:
            self.emit("pass")
            yield
            self.flush_counts()
        finally:
            self._indent -= 1
            self._counts = outer

    def checkpoint(self) -> int:
        return len(self.lines)

    def rewind(self, checkpoint: int) -> None:
        del self.lines[checkpoint:]
