"""Counts the HBM bytes and the instructions of the SparseCore kernels, in the simulator.

    python -m benchmarks.sparse_core_traffic [--tokens 8192] [--chip v6e] [--routing skewed] [--dtype float32]

The case is one expert shard of eight in Qwen3.5-397B's layer. The peers' kernels are counted too where
their wheels are installed; see `sparse_core_peers`. These are counts, not times.
"""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from benchmarks import sparse_core_peers
from tpu_moe_kernels.simulator import KernelRun, simulate, trace_for_chip
from tpu_moe_kernels.tpu import sparse_core as sc

FULL_TOKENS, EXPERTS, SHARDS = 8192, 512, 8
ROUTINGS = ("uniform", "skewed", "padded")
MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Case:
    chip: str = "v7x"
    tokens: int = 2048
    hidden: int = 4096
    top_k: int = 10
    dtype: str = "bfloat16"
    routing: str = "uniform"

    def rows(self) -> np.ndarray:
        """The sorted row of each route, int32[T, K]; -1 where its expert is on another shard."""
        rng = np.random.default_rng(0)
        scores = rng.gumbel(size=(self.tokens, EXPERTS))
        if self.routing == "skewed":  # Zipf, with favourites that change every eighth of the batch
            ranks = np.stack([rng.permutation(EXPERTS) + 1 for _ in range(8)])
            scores -= np.log(ranks)[np.arange(self.tokens) * 8 // self.tokens]
        ids = np.argsort(-scores)[:, : self.top_k]
        if self.routing == "padded":
            ids[self.tokens * 5 // 8 :] = EXPERTS
        rows = np.argsort(np.argsort(ids, axis=None, kind="stable")).reshape(ids.shape)
        return np.where(ids < EXPERTS // SHARDS, rows, -1).astype(np.int32)

    @property
    def row_bytes(self) -> int:
        return self.hidden * jnp.dtype(self.dtype).itemsize


class Count(NamedTuple):
    kernel: KernelRun
    around: int  # bytes that XLA moves before and after the kernel

    @property
    def bytes(self) -> int:
        return self.kernel.hbm_bytes_read + self.kernel.hbm_bytes_written + self.around

    @property
    def instructions(self) -> int:
        return sum(self.kernel.instructions)

    @property
    def busiest(self) -> int:
        return max(map(sum, self.kernel.subcores))

    @property
    def imbalance(self) -> float:
        """The busiest subcore's instructions over the mean."""
        return self.busiest * len(self.kernel.subcores) / self.instructions


class _Array(NamedTuple):
    sources: frozenset[Var]  # the arrays in HBM that it is computed from
    in_hbm: bool


def bytes_around_kernels(fn: Callable[..., Any], *args: Any, chip: str) -> int:
    """The bytes of every XLA pass in `fn`: padding, casting, masking, sorting and the rest.

    Each kernel operand or result that XLA computes is written once, and reads its sources once. So XLA
    fuses perfectly here, and a reshape or a bitcast is free.
    """
    computed: dict[int, tuple[_Array, Var]] = {}

    def stored(var: Var) -> _Array:
        return _Array(frozenset([var]), True)

    def store(array: _Array, var: Var) -> None:
        if not array.in_hbm:
            computed[id(array)] = array, var

    def walk(jaxpr: Any, inputs: list[_Array]) -> list[_Array]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> _Array:
            constant = _Array(frozenset(), True)
            return known.get(atom, constant) if isinstance(atom, Var) else constant

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, list(map(read, eqn.invars))
            if name in ("mpmd_map", "core_map", "pallas_call", "empty"):
                for operand, var in zip(operands, eqn.invars, strict=True):
                    store(operand, var)
                results = list(map(stored, eqn.outvars))
            elif name in ("jit", "tpu_moe_call", "custom_vjp_call", "custom_jvp_call"):
                results = walk(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands)
            elif name in ("reshape", "bitcast_convert_type", "new_ref", "get", "freeze"):
                results = operands
            else:
                sources = frozenset().union(*(operand.sources for operand in operands))
                results = [_Array(sources, False) for _ in eqn.outvars]
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    jaxpr = trace_for_chip(fn, *args, chip=chip).jaxpr
    for result, var in zip(walk(jaxpr, list(map(stored, jaxpr.invars))), jaxpr.outvars, strict=True):
        store(result, var)
    moved = [each.aval for array, var in computed.values() for each in (var, *array.sources)]
    return sum(aval.size * jax.dtypes.itemsize_bits(aval.dtype) // 8 for aval in moved)


def count(fn: Callable[..., Any], *args: Any, chip: str, allow_rewrites: bool = False) -> Count:
    with simulate(chip, allow_rewrites=allow_rewrites) as run:
        jax.jit(fn)(*args)
    [kernel] = run.kernels
    return Count(kernel, bytes_around_kernels(fn, *args, chip=chip))


def contenders(case: Case) -> Iterator[str]:
    yield from ("v2 in the layer", "v1 in the layer", "v2 alone", "v1 alone")
    if sparse_core_peers.installed():
        yield "tpu-inference"
        if (case.chip, case.dtype) == ("v7x", "bfloat16"):
            yield "tokamax"


def _peer(name: str) -> sparse_core_peers.Peer:
    return getattr(sparse_core_peers, name.replace("-", "_"))()


def count_gather(case: Case, contender: str, start: int = 0) -> Count:
    """`start` moves the valid rows along, for the contenders that take a range."""
    rows = case.rows()
    x = jnp.zeros((case.tokens, case.hidden), case.dtype)
    if contender == "v2 in the layer":
        return count(sc.gather_packed, x, rows, chip=case.chip)
    indices = np.zeros(rows.size, np.int32)
    indices[start + rows[rows >= 0]] = np.nonzero(rows >= 0)[0]
    bounds = np.int32([start]), np.int32([start + (rows >= 0).sum()])

    def ours(x: jax.Array, indices: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
        return sc.gather(x, indices, start[0], end[0], version=contender[:2])

    return count(
        ours if contender[0] == "v" else _peer(contender).gather, x, indices, *bounds, chip=case.chip
    )


def count_gather_reduce(case: Case, contender: str) -> Count:
    rows = case.rows()
    weights = np.ones(rows.shape, np.float32)
    filled = -(-(rows.max() + 1) // 16) * 16  # no kernel reads the rest, so leave it out to save memory
    x = jnp.zeros((filled, case.hidden), case.dtype)
    if contender[0] != "v":
        reduce = _peer(contender).gather_reduce
        flat = np.maximum(rows, 0).ravel(), weights.ravel(), (rows >= 0).ravel()
        return count(lambda *args: reduce(*args, case.top_k), x, *flat, chip=case.chip, allow_rewrites=True)
    options: dict[str, Any] = {"out_dtype": case.dtype, "version": contender[:2]}
    if contender.endswith("layer") and case.dtype == "bfloat16":
        x = jnp.zeros((filled, sc.packed_width(case.hidden)), jnp.int32)
        reduce, options = sc.gather_reduce_packed, {**options, "width": case.hidden}
    else:
        reduce = sc.gather_reduce
    return count(lambda *args: reduce(*args, **options), x, rows, weights, chip=case.chip)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chip", choices=("v5p", "v6e", "v7x"), default=Case.chip)
    parser.add_argument("--tokens", type=int, default=Case.tokens)
    parser.add_argument("--hidden", type=int, default=Case.hidden)
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default=Case.dtype)
    parser.add_argument("--routing", choices=ROUTINGS, default=Case.routing)
    case = Case(**vars(parser.parse_args(argv)))
    valid = int((case.rows() >= 0).sum())
    scale = FULL_TOKENS / case.tokens / MIB

    print(f"{case}: {valid} of {case.tokens * case.top_k} routes are valid.")
    if case.tokens != FULL_TOKENS:
        print(f"This is a reduced size with the same proportions. MiB are scaled to {FULL_TOKENS} tokens.")
        print("Rounding to blocks weighs more here than at full size: the peers' gathers round to 2048 rows.")
    print("Counts, not times. MiB include XLA's passes around the kernel. Instructions are as traced.")
    print("The minimum reads each valid row once and writes each result row once.")
    minimum = {"gather": 2 * valid * case.row_bytes, "gather-reduce": (valid + case.tokens) * case.row_bytes}
    totals = dict.fromkeys(contenders(case), 0)
    for operation, counter in (("gather", count_gather), ("gather-reduce", count_gather_reduce)):
        print(f"\n{operation:16}     MiB  of it XLA  vector/row  all/row  busiest subcore  busiest/mean")
        print(f"{'minimum':16}{minimum[operation] * scale:8.1f}")
        for contender in totals:
            counted = counter(case, contender)
            totals[contender] += counted.bytes
            print(
                f"{contender:16}{counted.bytes * scale:8.1f}{counted.around * scale:11.1f}"
                f"{counted.kernel.instructions.vector / valid:12.0f}{counted.instructions / valid:9.0f}"
                f"{counted.busiest:17,}{counted.imbalance:14.3f}",
                flush=True,
            )
    print(f"\n{'both':16}     MiB")
    for name, total in {"minimum": sum(minimum.values()), **totals}.items():
        print(f"{name:16}{total * scale:8.1f}")


if __name__ == "__main__":
    main()
