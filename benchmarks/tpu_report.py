"""What `tpu_time` reports: a table for each operation, the crossovers, and one JSON file that has it all."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

FIELDS = ("chip", "packages", "crossovers", "results")  # by which an earlier report is known


@dataclass(frozen=True)
class Result:
    operation: str
    variant: str
    tokens: int
    microseconds: float | None = None  # a call; None if it was simulated, or failed
    error: float | None = None  # relative to XLA's result
    failure: str | None = None

    def __str__(self) -> str:
        if self.failure is not None:
            return "FAILED"
        return "right" if self.microseconds is None else f"{self.microseconds:.1f}"


def crossovers(results: Sequence[Result]) -> Iterator[str]:
    """A sentence for each time that one variant passes another, as the tokens grow."""
    times: dict[tuple[str, str], dict[int, float]] = {}
    for result in results:
        if result.microseconds is not None:
            times.setdefault((result.operation, result.variant), {})[result.tokens] = result.microseconds
    for ((operation, name), own), ((rival_operation, rival), other) in itertools.permutations(
        times.items(), 2
    ):
        if operation == rival_operation:
            decided = sorted(tokens for tokens in own.keys() & other.keys() if own[tokens] != other[tokens])
            for fewer, more in itertools.pairwise(decided):
                if own[fewer] > other[fewer] and own[more] < other[more]:
                    yield f"{operation}: {name} overtakes {rival} between {fewer} and {more} tokens"


def as_text(results: Sequence[Result]) -> str:
    operations = dict.fromkeys(result.operation for result in results)
    sections = [_table(name, [r for r in results if r.operation == name]) for name in operations]
    failures = (f"{r.operation}, {r.variant}, {r.tokens} tokens: {r.failure}" for r in results if r.failure)
    sections += "\n".join(crossovers(results)), "\n".join(failures)
    return "\n\n".join(filter(None, sections))


def as_json(setting: Mapping[str, Any], results: Sequence[Result]) -> bytes:
    findings = {"crossovers": list(crossovers(results)), "results": [asdict(result) for result in results]}
    return f"{json.dumps({**setting, **findings}, indent=2)}\n".encode()


def _table(operation: str, results: Sequence[Result]) -> str:
    variants = list(dict.fromkeys(result.variant for result in results))
    is_timed = any(result.microseconds is not None for result in results)
    rows = [["tokens", *variants, *(["fastest"] if is_timed else [])]]
    for tokens in sorted({result.tokens for result in results}):
        cells = {result.variant: result for result in results if result.tokens == tokens}
        rows.append([str(tokens), *(str(cells.get(variant, "-")) for variant in variants)])
        if is_timed:
            times = {name: cell.microseconds for name, cell in cells.items() if cell.microseconds is not None}
            rows[-1].append(min(times, key=times.__getitem__, default="-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    title = f"{operation}, microseconds a call" if is_timed else operation
    return "\n".join([title, *("  ".join(map(str.rjust, row, widths)) for row in rows)])
