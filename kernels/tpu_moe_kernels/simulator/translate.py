"""Translates a kernel's jaxpr, once, into a Python generator that every subcore runs.

Each equation becomes a line or so, and calls and pipelines are inlined. The generator yields at each
barrier. A `parallel_loop` with no carry runs all its iterations at once, along a leading axis of each
value, unless it holds a DMA or a branch that differs between them.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from tpu_moe_kernels._jax.simulation import inputs_of, location
from tpu_moe_kernels.simulator import arithmetic
from tpu_moe_kernels.simulator.errors import UnsupportedKernelError
from tpu_moe_kernels.simulator.kernel import Kernel
from tpu_moe_kernels.simulator.memory import Layout
from tpu_moe_kernels.simulator.refs import Space, is_ref, parse_ref, space_of
from tpu_moe_kernels.simulator.source import NeedsOrder, Source, Value, has_native_type
from tpu_moe_kernels.simulator.translate_memory import MemoryTranslator

_FILE_NAME = "<SparseCore kernel>"
_IGNORED = frozenset({"delay", "trace_start", "trace_stop", "trace_value"})
_INDEX = np.int32(0)  # stands in for the aval of an index


@dataclass(frozen=True)
class Program:
    run: Callable[..., Iterator[None]]  # takes a `Subcore`, its mesh indices, the operands and the outputs
    equations: list[tuple[JaxprEqn, ...]]  # those that enclose each line

    def locate(self, error: BaseException) -> str:
        """The line of the user's kernel at which `error` arose, as a suffix for its message."""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename == _FILE_NAME:
                return location(*self.equations[line - 1])
        return ""


def translate(kernel: Kernel) -> Program:
    source = Source(kernel.hardware.num_lanes)
    try:
        _Translator(source, kernel).kernel()
    except UnsupportedKernelError as error:
        where = location(*source.enclosing)
        raise UnsupportedKernelError(f"Kernel {kernel.name!r}{where}: {error}.") from None
    namespace = {"int32_": np.int32, "bool_": np.bool_, **source.constants}
    exec(compile("\n".join(line for line, _ in source.lines), _FILE_NAME, "exec"), namespace)
    return Program(namespace["run"], [enclosing for _, enclosing in source.lines])


def _live_equations(jaxpr: Any) -> list[JaxprEqn]:
    """The equations without the arithmetic, and the old values of stores, that nothing uses."""
    used = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    live = []
    for eqn in reversed(jaxpr.eqns):
        name = eqn.primitive.name
        if used.isdisjoint(eqn.outvars):
            if not eqn.effects and (name in arithmetic.RULES or name == "jit"):
                continue
            if name == "swap":
                eqn = eqn.replace(outvars=[])
        used.update(atom for atom in eqn.invars if isinstance(atom, Var))
        live.append(eqn)
    return live[::-1]


class _Translator:
    def __init__(self, source: Source, kernel: Kernel) -> None:
        self._source, self._kernel = source, kernel
        self._memory = MemoryTranslator(source, kernel)
        self._axis_indices = {axis: Value(source.name(), _INDEX) for axis in kernel.axes}
        self._program_ids = list(self._axis_indices.values())
        self._grid = [source.read(size) for size in kernel.axes.values()]
        self._rules: dict[str, Callable[[Any], list[Value]]] = {
            **self._memory.rules,
            "axis_index": self._axis_index,
            "barrier": self._barrier,
            "cond": self._cond,
            "custom_jvp_call": lambda eqn: self._call(eqn, eqn.params["call_jaxpr"]),
            "debug_print": self._debug_print,
            "emit_pipeline": self._pipeline,
            "empty_ref": lambda eqn: [self._allocate(eqn.outvars[0], "a buffer")],
            "jit": lambda eqn: self._call(eqn, eqn.params["jaxpr"]),
            "multiple_of": self._multiple_of,
            "num_programs": lambda eqn: [self._grid[eqn.params["axis"]]],
            "parallel_loop": self._parallel_loop,
            "pipeline_body": self._pipeline_body,
            "program_id": lambda eqn: [self._program_ids[eqn.params["axis"]]],
            "run_scoped": self._run_scoped,
            "scan": self._scan,
            "while": self._while,
        }

    def kernel(self) -> None:
        source, kernel = self._source, self._kernel
        given = [Value(source.name(), v.aval) for v in kernel.arguments if v not in kernel.scratch]
        if any(is_ref(v) and space_of(v.aval) is Space.SEMAPHORE for v in given):
            raise UnsupportedKernelError("a semaphore that outlives its kernel is not modelled")
        parameters = ", ".join(value.code for value in (*self._axis_indices.values(), *given))
        with source.block(f"def run(core, {parameters}):"):
            source.emit("yield from ()")
            source.emit("vector = scalar = 0")
            self._scope(kernel.body, given, "scratch")
            source.flush_counts()
            source.emit("core.vector, core.scalar = vector, scalar")

    def _inline(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        source = self._source
        outer_values, enclosing = source.values, source.enclosing
        source.values = dict(zip(inputs_of(jaxpr), arguments, strict=True))
        try:
            for eqn in _live_equations(jaxpr):
                source.enclosing = (*enclosing, eqn)
                source.values.update(zip(eqn.outvars, self._equation(eqn), strict=True))
            source.enclosing = enclosing
            return self._read(jaxpr.outvars)
        finally:
            source.values = outer_values

    def _read(self, atoms: Sequence[Any]) -> list[Value]:
        return [self._source.read(atom) for atom in atoms]

    def _equation(self, eqn: JaxprEqn) -> list[Value]:
        name = eqn.primitive.name
        if name in _IGNORED:
            return []
        if rule := arithmetic.rule_for(eqn):
            return self._arithmetic(eqn, rule)
        if name in self._rules and (name != "gather" or eqn.effects):
            return self._rules[name](eqn)
        raise UnsupportedKernelError(f"the simulator does not know the primitive {name!r}")

    def _arithmetic(self, eqn: Any, rule: Callable[[Any], Any]) -> list[Value]:
        source, name, operands = self._source, eqn.primitive.name, self._read(eqn.invars)
        avals = [var.aval for var in eqn.outvars]
        if name == "convert_element_type" and operands[0].aval.dtype == avals[0].dtype:
            return operands
        if name not in arithmetic.FREE:
            source.count(*avals, *(operand.aval for operand in operands if name != "slice"))
        if expression := self._native_expression(name, operands, avals[0]):
            return [Value(source.assign(expression), avals[0])]

        codes = [source.as_numpy(operand) for operand in operands]
        if name in arithmetic.ELEMENTWISE:  # a scalar operand meets every lane
            for i, operand in enumerate(operands):
                if operand.varies and operand.aval.ndim < avals[0].ndim:
                    codes[i] += f"[...{', None' * avals[0].ndim}]"
        call = f"{source.constant(rule(eqn))}({', '.join(codes)})"
        varies = any(operand.varies for operand in operands)
        if not eqn.primitive.multiple_results:
            return [source.from_numpy(call, avals[0], varies)]
        results = source.assign(call)
        return [source.from_numpy(f"{results}[{i}]", aval, varies) for i, aval in enumerate(avals)]

    @staticmethod
    def _native_expression(name: str, operands: list[Value], result: Any) -> str | None:
        if not (has_native_type(result) and all(operand.is_native for operand in operands)):
            return None
        codes = [operand.code for operand in operands]
        if name == "select_n" and len(codes) == 3:
            return "{2} if {0} else {1}".format(*codes)
        if name == "convert_element_type":
            return f"{codes[0]} != 0" if result.dtype == np.bool_ else f"+{codes[0]}"
        if name == "not" and result.dtype == np.bool_:
            return f"not {codes[0]}"
        return arithmetic.INT32_EXPRESSIONS.get(name, "").format(*codes)

    def _multiple_of(self, eqn: Any) -> list[Value]:
        [value] = self._read(eqn.invars)
        self._source.emit(f"core.check_multiple({value.code}, {eqn.params['values'][0]})")
        return [value]

    def _axis_index(self, eqn: Any) -> list[Value]:
        if (axis := eqn.params["axis_name"]) not in self._axis_indices:
            raise UnsupportedKernelError(f"axis {axis!r} is not the kernel's; pass its index as an operand")
        return [self._axis_indices[axis]]

    def _barrier(self, eqn: Any) -> list[Value]:
        self._source.require_order()
        self._source.count()
        self._source.emit("yield")
        return []

    def _debug_print(self, eqn: Any) -> list[Value]:
        self._source.require_order()
        shown = [f"core.load({v.code})" if is_ref(v) else v.code for v in self._read(eqn.invars)]
        self._source.emit(f"print({', '.join([repr(eqn.params['fmt']), *shown])})")
        return []

    # Scopes and calls

    def _call(self, eqn: Any, jaxpr: Any) -> list[Value]:
        constants = [np.asarray(value) for value in getattr(jaxpr, "consts", ())]
        known = [self._source.from_numpy(self._source.constant(c), c, varies=False) for c in constants]
        return self._inline(jaxpr, [*known, *self._read(eqn.invars)])

    def _allocate(self, var: Any, role: str) -> Value:
        self._source.require_order()
        layout = Layout(role, var.aval, space_of(var.aval), self._kernel.tensor_core_tiling)
        return Value(self._source.assign(f"core.allocate({self._source.constant(layout)})"), var.aval)

    def _scope(self, jaxpr: Any, given: list[Value], role: str) -> list[Value]:
        """Runs `jaxpr` with fresh memory for the inputs that come after those given."""
        fresh = [self._allocate(var, f"{role} {i}") for i, var in enumerate(inputs_of(jaxpr)[len(given) :])]
        results = self._inline(jaxpr, [*given, *fresh])
        self._source.emit(f"core.free({', '.join(value.code for value in fresh)})")
        return results

    def _run_scoped(self, eqn: Any) -> list[Value]:
        return self._scope(eqn.params["jaxpr"], self._read(eqn.invars), "scoped buffer")

    def _pipeline(self, eqn: Any) -> list[Value]:
        self._source.require_order()
        dynamic = iter(eqn.params["args_tree"].unflatten(eqn.invars).dynamic_grid_spec)
        grid = [size if isinstance(size, int) else next(dynamic) for size in eqn.params["grid_mapping"].grid]
        outer, self._grid = self._grid, self._read(grid) + self._grid
        self._call(eqn, self._kernel.pipeline(eqn))
        self._grid = outer
        return []

    def _pipeline_body(self, eqn: Any) -> list[Value]:
        jaxpr = eqn.params["jaxpr"]
        step, constants, refs = eqn.params["in_tree"].unflatten(eqn.invars)
        views = [self._memory.view(parse_ref(ref)) for ref in refs]
        views = [view._replace(code=self._source.assign(view.code)) for view in views]
        takes_step = len(inputs_of(jaxpr)) > len(constants) + len(views)
        outer = self._program_ids
        self._program_ids = self._read(step.index) + outer[len(step.index) :]
        self._inline(jaxpr, self._read([*constants, *(jax.tree.leaves(step) if takes_step else ())]) + views)
        self._program_ids = outer
        return []

    # Control flow

    def _cond(self, eqn: Any) -> list[Value]:
        source, branches = self._source, eqn.params["branches"]
        which, *operands = self._read(eqn.invars)
        varies = any(operand.varies for operand in operands)
        results = [Value(source.name(), var.aval, varies) for var in eqn.outvars]
        source.count()
        for i, branch in enumerate(branches):
            with source.block(f"{'elif' if i else 'if'} {source.uniform(which)} == {i}:"):
                source.move(results, self._inline(branch, operands))
        return results

    def _loop(
        self, header: str, initial: list[Value], step: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        """Emits a loop with a carry, again if it turns out that more of the carry varies."""
        source = self._source
        carry = [value._replace(code=source.name()) for value in initial]
        while True:
            checkpoint = source.checkpoint()
            source.move(carry, initial)
            with source.block(header):
                source.count()
                following = step(carry)
                source.move(carry, following)
            widened = [c._replace(varies=c.varies or f.varies) for c, f in zip(carry, following, strict=True)]
            if [value.varies for value in widened] == [value.varies for value in carry]:
                return carry
            source.rewind(checkpoint)
            carry = widened

    def _scan(self, eqn: Any) -> list[Value]:
        jaxpr, operands = eqn.params["jaxpr"], self._read(eqn.invars)
        inner, outer = (*inputs_of(jaxpr), *jaxpr.outvars), (*eqn.invars, *eqn.outvars)
        if any(a.aval.shape != b.aval.shape for a, b in zip(inner, outer, strict=True)):
            raise UnsupportedKernelError("a scan over arrays is not modelled; use a fori_loop")
        split = len(operands) - len(eqn.outvars)
        header = f"for _ in range({eqn.params['length']}):"
        return self._loop(
            header, operands[split:], lambda carry: self._inline(jaxpr, operands[:split] + carry)
        )

    def _while(self, eqn: Any) -> list[Value]:
        source, params, operands = self._source, eqn.params, self._read(eqn.invars)
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def step(carry: list[Value]) -> list[Value]:
            [goes_on] = self._inline(params["cond_jaxpr"], operands[:first] + carry)
            source.flush_counts()
            source.emit(f"if not {source.uniform(goes_on)}: break")
            return self._inline(params["body_jaxpr"], operands[first:second] + carry)

        return self._loop("while True:", operands[second:], step)

    def _parallel_loop(self, eqn: Any) -> list[Value]:
        source, jaxpr = self._source, eqn.params["jaxpr"]
        *bounds, constants, initial = eqn.params["tree"].unflatten(self._read(eqn.invars))
        indices = source.assign(f"range({', '.join(map(source.uniform, bounds))})")
        index = Value(source.name(), _INDEX)
        if not initial and self._all_at_once(jaxpr, constants, index, indices):
            return []
        header = f"for {index.code} in core.iterations_in_turn({indices}):"
        return self._loop(header, initial, lambda carry: self._inline(jaxpr, [*constants, index, *carry]))

    def _all_at_once(self, jaxpr: Any, constants: list[Value], index: Value, indices: str) -> bool:
        source = self._source
        checkpoint, enclosing = source.checkpoint(), source.enclosing
        header = f"for {index.code} in core.iterations_at_once({indices}, {len(source.batch_sizes)}):"
        source.batch_sizes.append(f"len({indices})")
        try:
            with source.block(header):
                source.count()
                self._inline(jaxpr, [*constants, index._replace(varies=True)])
        except NeedsOrder:
            source.rewind(checkpoint)
            source.enclosing = enclosing
            return False
        finally:
            source.batch_sizes.pop()
        return True
