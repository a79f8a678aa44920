"""Translates the primitives that touch memory into calls of a `Subcore`, named `core`."""

from collections.abc import Callable
from typing import Any

from tpu_moe_kernels.simulator.alignment import alignment_demands
from tpu_moe_kernels.simulator.bits import bit_width
from tpu_moe_kernels.simulator.errors import UnsupportedKernelError
from tpu_moe_kernels.simulator.kernel import Kernel
from tpu_moe_kernels.simulator.refs import (
    Bitcast,
    Dma,
    Index,
    Ref,
    Reshape,
    Space,
    Window,
    parse_dma,
    parse_ref,
)
from tpu_moe_kernels.simulator.source import NeedsOrder, Source, Value


class MemoryTranslator:
    def __init__(self, source: Source, kernel: Kernel) -> None:
        self._source, self._kernel = source, kernel
        self.rules: dict[str, Callable[[Any], list[Value]]] = {
            "addupdate": self._store,
            "dma_start": self._dma_start,
            "dma_wait": self._dma_wait,
            "gather": self._gather,
            "get": self._load,
            "load": self._load,
            "sc_fetch_and_add": self._fetch_and_add,
            "scatter": self._scatter,
            "semaphore_read": self._semaphore_read,
            "semaphore_signal": self._semaphore_signal,
            "semaphore_wait": self._semaphore_wait,
            "swap": self._store,
        }

    def view(self, ref: Ref) -> Value:
        source = self._source
        code, aval, varies = source.read(ref.root)
        # Iterations that run at once lie a fixed distance apart only along evenly spaced dimensions.
        width = bit_width(aval.dtype) if ref.space is not Space.SEMAPHORE else 32
        uneven_rows, uneven_columns = width < 32, False
        for step in ref.steps:
            if isinstance(step, Bitcast):
                if varies and bit_width(step.dtype) != width:
                    raise NeedsOrder
                width = bit_width(step.dtype)
                uneven_rows = width < 32
                code += f".bitcast({source.constant(step.dtype)})"
            elif isinstance(step, Reshape):
                uneven_rows = uneven_columns = True
                code += f".reshape({step.shape})"
            else:
                moving = [source.read(d.start if isinstance(d, Window) else d).varies for d in step.dims]
                if (uneven_rows and any(moving[:-1])) or (uneven_columns and moving[-1]):
                    raise NeedsOrder
                uneven_columns |= uneven_rows and not isinstance(step.dims[-1], Window)
                varies |= any(moving)
                code += self._index(step, ref.space)
        return Value(code, aval, varies)

    def _index(self, step: Index, space: Space) -> str:
        source = self._source

        def start(atom: Any) -> str:
            value = source.read(atom)
            return value.code if value.varies else source.uniform(value)

        dims = [
            f"({start(dim.start)}, {self._uniform(dim.size)}, {dim.stride})"
            if isinstance(dim, Window)
            else start(dim)
            for dim in step.dims
        ]
        if space is Space.HBM and any(isinstance(d, Window) and type(d.size) is not int for d in step.dims):
            dims.append("into_padding=True")
        return f".index({', '.join(dims)})"

    def _uniform(self, atom: Any) -> str:
        return self._source.uniform(self._source.read(atom))

    def _local_view(self, root: Any, transforms: Any) -> Value:
        ref = parse_ref(root, transforms)
        if ref.rows is not None:
            raise UnsupportedKernelError("loads and stores take no vector index; use plsc.load_gather")
        if ref.space.is_shared:
            raise UnsupportedKernelError(f"loads and stores cannot reach {ref.space.name}; copy it by DMA")
        view = self.view(ref)
        return view._replace(code=self._source.assign(view.code))

    def _masked_view(self, eqn: Any, first_index: int) -> tuple[Value, list[Value]]:
        """The view of a load or store, and its mask if it has one."""
        end = len(eqn.invars) - eqn.params.get("has_mask", False)
        view = self._local_view(eqn.invars[0], eqn.params["tree"].unflatten(eqn.invars[first_index:end]))
        return view, [self._source.read(mask) for mask in eqn.invars[end:]]

    def _loaded(self, eqn: Any, method: str, arguments: list[Value]) -> list[Value]:
        aval = eqn.outvars[0].aval
        self._source.count(aval)
        call = f"core.{method}({', '.join(argument.code for argument in arguments)})"
        return [self._source.from_numpy(call, aval, any(argument.varies for argument in arguments))]

    def _load(self, eqn: Any) -> list[Value]:
        view, mask = self._masked_view(eqn, 1)
        return self._loaded(eqn, "load_expanded" if mask else "load", [view, *mask])

    def _store(self, eqn: Any) -> list[Value]:
        source = self._source
        view, mask = self._masked_view(eqn, 2)
        old = self._loaded(eqn, "load", [view]) if eqn.outvars else []
        values = source.read(eqn.invars[1])
        add = eqn.params.get("add", eqn.primitive.name == "addupdate")
        source.count(values.aval)
        arguments = ", ".join([view.code, source.as_numpy(values), *(m.code for m in mask), str(add)])
        source.emit(f"core.{'store_compressed' if mask else 'store'}({arguments})")
        return old

    def _lanes(self, indices: list[Any], mask: Any) -> tuple[Value, Value]:
        vectors = [self._source.read(index) for index in indices]
        listed = Value(f"[{', '.join(v.code for v in vectors)}]", None, any(v.varies for v in vectors))
        return listed, Value("None", None) if mask is None else self._source.read(mask)

    def _gather(self, eqn: Any) -> list[Value]:
        root, transforms, indices, mask = eqn.params["tree"].unflatten(eqn.invars)
        return self._loaded(eqn, "gather", [self._local_view(root, transforms), *self._lanes(indices, mask)])

    def _scatter(self, eqn: Any) -> list[Value]:
        root, transforms, indices, values, mask = eqn.params["tree"].unflatten(eqn.invars)
        view, values = self._local_view(root, transforms), self._source.read(values)
        indices, mask = self._lanes(indices, mask)
        self._source.count(values.aval)
        self._source.emit(
            f"core.scatter({view.code}, {indices.code}, {values.code}, {mask.code}, {eqn.params['add']})"
        )
        return []

    def _local_dma(self, eqn: Any) -> tuple[Dma, str]:
        """A DMA, and the bits that it moves."""
        self._source.require_order()
        dma = parse_dma(eqn)
        if dma.is_remote:
            raise UnsupportedKernelError("a DMA to another core or chip is not modelled")
        side = dma.dense_side
        indexed = dma.source if side is dma.target else dma.target
        if dma.is_indirect and (side.space is not Space.VMEM or not indexed.space.is_shared):
            raise UnsupportedKernelError("an indirect DMA goes between VMEM and rows of HBM or VMEM_SHARED")
        return dma, " * ".join([str(bit_width(side.dtype)), *map(self._uniform, side.shape)])

    def _optional_view(self, ref: Ref | None) -> str:
        return "None" if ref is None else self.view(ref).code

    def _dma_start(self, eqn: Any) -> list[Value]:
        source = self._source
        dma, bits = self._local_dma(eqn)
        for demand in alignment_demands(dma, self._kernel):
            if not all(isinstance(term, int) for term in demand.terms):
                total = " + ".join(map(self._uniform, demand.terms))
                source.emit(f"core.check_alignment({source.constant(demand)}, {total})")
        arguments = [self.view(dma.source).code, self.view(dma.target).code, bits]
        arguments += map(self._optional_view, (dma.target_semaphore, dma.source_semaphore))
        for side in (dma.source, dma.target):
            if side.rows is not None:
                rows = self.view(side.rows) if isinstance(side.rows, Ref) else source.read(side.rows)
                arguments += [rows.code, str(side.ignored_row), str(eqn.params["add"])]
        source.emit(f"core.start_dma({', '.join(arguments)})")
        return []

    def _dma_wait(self, eqn: Any) -> list[Value]:
        dma, bits = self._local_dma(eqn)
        self._source.count()
        self._source.emit(f"core.wait({self._optional_view(dma.target_semaphore)}, {bits})")
        return []

    def _semaphore(self, eqn: Any) -> tuple[str, list[Any]]:
        self._source.require_order()
        self._source.count()
        root, transforms, *rest = eqn.params["args_tree"].unflatten(eqn.invars)
        return self.view(parse_ref(root, transforms)).code, rest

    def _semaphore_read(self, eqn: Any) -> list[Value]:
        view, _ = self._semaphore(eqn)
        return [Value(self._source.assign(f"core.read_semaphore({view})"), eqn.outvars[0].aval)]

    def _semaphore_signal(self, eqn: Any) -> list[Value]:
        view, (amount, *destination) = self._semaphore(eqn)
        if any(part is not None for part in destination):
            raise UnsupportedKernelError("a signal to another core or chip is not modelled")
        self._source.emit(f"core.signal({view}, {self._uniform(amount)})")
        return []

    def _semaphore_wait(self, eqn: Any) -> list[Value]:
        view, (amount, decrement) = self._semaphore(eqn)
        self._source.emit(f"core.wait({view}, {self._uniform(amount)})")
        self._source.emit(f"if not {self._uniform(decrement)}: core.signal({view}, {self._uniform(amount)})")
        return []

    def _fetch_and_add(self, eqn: Any) -> list[Value]:
        source = self._source
        source.require_order()
        source.count()
        root, value, *indices, subcore = (source.read(atom).code for atom in eqn.invars)
        call = f"core.fetch_and_add({root}.index({', '.join(indices)}), {value}, {subcore})"
        return [Value(source.assign(call), eqn.outvars[0].aval)]
