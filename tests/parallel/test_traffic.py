"""The figures in docs/parallel.md are the script's, and the script's are the program's."""

from pathlib import Path

import jax
import pytest

from benchmarks.parallel import Deployment, tables
from tests.parallel.test_programs import FP8, headline, lowered_collectives
from tpu_moe_kernels.simulator import chip_mesh


def test_the_page_holds_the_tables():
    page = (Path(__file__).parents[2] / "docs" / "parallel.md").read_text(encoding="utf-8")
    assert [table for table in tables() if table not in page] == []


def test_where_gathering_stops_paying():
    def gathering_wins(on_torus):
        return [
            n for n in (8, 16, 32, 64, 128, 256) if Deployment(n).sent() < Deployment(n).all_to_all(on_torus)
        ]

    assert (gathering_wins(on_torus=False), gathering_wins(on_torus=True)) == ([8], [8])


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_bytes_are_those_of_the_lowered_program(fp8):
    function, arguments = headline(
        chip_mesh("v7x", {"e": 8}), backend="xla", activation_dtype=FP8 if fp8 else None
    )
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    widths = {"bf16": 2, "f8E4M3FN": 1, "i32": 4}
    # The sizes are those of the results: all eight parts of a gather, and one part of a scatter.
    parts = (
        widths[dtype] * size // (8 if kind == "all_gather" else 1)
        for kind, dtype, size in lowered_collectives(text)
    )
    assert 7 * sum(parts) == Deployment(8).sent(fp8)
    routed, shared = arguments[2:4]
    assert routed.nbytes // 8 + shared.nbytes == Deployment(8).weights
