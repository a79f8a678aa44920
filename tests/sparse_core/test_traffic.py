"""Pins the counts that `benchmarks/sparse_core_traffic.py` prints, at reduced sizes."""

import jax
import jax.numpy as jnp
import pytest

import tpu_moe
from benchmarks import sparse_core_traffic as traffic
from benchmarks.sparse_core_traffic import Case
from tpu_moe_kernels.simulator import trace_for_chip
from tpu_moe_kernels.tpu import sparse_core as sc


def valid_rows(case):
    return int((case.rows() >= 0).sum())


@pytest.mark.slow
def test_the_layer_moves_less_than_335_mib_at_full_size():
    case = Case(tokens=256)
    rows = case.rows()
    ids = jnp.where(rows >= 0, rows % 2, -1)
    x = jnp.zeros((case.tokens, case.hidden), jnp.bfloat16)
    up = jnp.zeros((2, case.hidden, 128), jnp.bfloat16)
    arguments = x, tpu_moe.Experts(up, up, up.mT), tpu_moe.Routing(ids, jnp.ones(ids.shape))

    def layer(*arguments):
        return tpu_moe.fused_moe_gmm(*arguments, backend="tpu")

    with tpu_moe.kernel_versions(gather="v2", gather_reduce="v2"):
        with tpu_moe.simulate("v7x") as run:
            layer(*arguments)
        moved = traffic.bytes_around_kernels(layer, *arguments, chip="v7x")
    assert [kernel.name for kernel in run.kernels] == ["ragged_gather_v2", "ragged_gather_reduce_v2"]
    moved += sum(kernel.hbm_bytes_read + kernel.hbm_bytes_written for kernel in run.kernels)
    assert 270 < moved * traffic.FULL_TOKENS / case.tokens / traffic.MIB < 335
    gather, reduce = (kernel.instructions.vector / valid_rows(case) for kernel in run.kernels)
    assert gather < 600 and reduce < 1200  # the peers: over 1500 and 3000


@pytest.mark.slow
def test_the_layers_kernels_at_full_size():
    case = Case(tokens=traffic.FULL_TOKENS)
    gather, reduce = (
        count(case, "v2 in the layer") for count in (traffic.count_gather, traffic.count_gather_reduce)
    )
    assert gather.instructions <= 650 * valid_rows(case)
    assert reduce.instructions <= 1600 * valid_rows(case)
    assert gather.bytes + reduce.bytes <= 291 * traffic.MIB
    assert max(gather.imbalance, reduce.imbalance) < 1.05


@pytest.mark.parametrize(
    ("counter", "contender"),
    [
        (traffic.count_gather, "v2 in the layer"),
        (traffic.count_gather, "v2 alone"),
        (traffic.count_gather_reduce, "v2 in the layer"),
    ],
)
def test_v2_keeps_at_least_four_gathers_in_flight(counter, contender):
    assert counter(Case("v6e", tokens=4096, hidden=256), contender).kernel.gathers_in_flight >= 4


def test_a_row_is_one_dma():
    case = Case(tokens=16, hidden=512)  # one column block
    rows = valid_rows(case)
    # Beside the rows: the routes and the weights, and the tile that is written.
    assert traffic.count_gather_reduce(case, "v1 alone").kernel.instructions.dma == rows + 3


def test_32_bit_rows_are_sent_from_where_they_arrive():
    case = Case(tokens=128, hidden=1024, dtype="float32")
    copying = 2 * case.hidden // 16  # a load and a store for each vector
    assert traffic.count_gather(
        case, "v2 in the layer"
    ).kernel.instructions.vector < copying / 2 * valid_rows(case)


@pytest.mark.parametrize("contender", ["v1 alone", "v2 alone"])
@pytest.mark.parametrize(
    "case",
    [
        Case("v7x", 200, 2048, dtype="bfloat16", routing="skewed"),
        Case("v7x", 200, 1024, dtype="float32", routing="padded"),
        Case("v6e", 200, 2048, dtype="bfloat16", routing="padded"),
        Case("v5p", 200, 1024, dtype="float32", routing="skewed"),
    ],
    ids=lambda case: f"{case.chip}-{case.dtype}",
)
def test_each_kernel_alone_is_near_its_floor(case, contender):
    valid = valid_rows(case)
    reads, margin = (2, 1.05) if case.dtype == "bfloat16" else (1, 1.1)
    gather, reduce = (
        traffic.count_gather(case, contender, start=13),
        traffic.count_gather_reduce(case, contender),
    )
    assert 1 <= gather.bytes / ((reads * valid + valid) * case.row_bytes) <= margin
    assert 1 <= reduce.bytes / ((reads * valid + case.tokens) * case.row_bytes) <= margin
    assert reduce.kernel.hbm_bytes_written == case.tokens * case.row_bytes

    # Vector instructions for each vector of a row. A float32 gather only moves data.
    vectors = case.hidden // (16 if case.chip == "v7x" else 8)
    assert gather.kernel.instructions.vector < (4.5 if case.dtype == "bfloat16" else 0.1) * valid * vectors
    assert reduce.kernel.instructions.vector < (5.5 * valid + 4 * case.tokens) * vectors


@pytest.mark.parametrize("counter", [traffic.count_gather, traffic.count_gather_reduce])
def test_v2_shares_the_work_evenly_when_the_routes_are_bunched(counter):
    case = Case(tokens=8192, hidden=256, top_k=4, routing="padded")  # equal runs of tokens would give 1.6
    assert counter(case, "v2 in the layer").imbalance < 1.2


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_reduce_has_no_sort_and_no_scatter_by_xla(version):
    def reduce(*arguments):
        return sc.gather_reduce(*arguments, jnp.bfloat16, version=version)

    arguments = jnp.zeros((64, 128), jnp.bfloat16), jnp.zeros((64, 8), jnp.int32), jnp.zeros((64, 8))
    text = trace_for_chip(reduce, *arguments, chip="v7x").lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text
    assert "stablehlo.sort" not in text and "stablehlo.scatter" not in text


def test_passes_around_a_kernel_are_counted():
    def gather(x, indices):
        return sc.gather(x, indices, 0, 32, version="v2")

    def around(columns):
        x = jax.ShapeDtypeStruct((16, columns), jnp.float32)
        return traffic.bytes_around_kernels(gather, x, jax.ShapeDtypeStruct((32,), jnp.int32), chip="v7x")

    assert around(128) == 64  # the range
    assert around(100) == 64 + (16 + 32) * (100 + 128) * 4  # and one pass to pad, one to trim


@pytest.mark.slow
def test_the_benchmark_prints_its_table(capsys, monkeypatch):
    monkeypatch.setattr(traffic.sparse_core_peers, "installed", lambda: False)
    traffic.main(["--tokens=32", "--hidden=256"])
    printed = capsys.readouterr().out
    assert "reduced size" in printed
    assert (
        printed.count("\nminimum") == printed.count("\nv1 alone") == printed.count("\nv2 in the layer") == 3
    )


@pytest.mark.peers
@pytest.mark.parametrize("counter", [traffic.count_gather, traffic.count_gather_reduce])
def test_v2_does_less_than_the_peers(counter):
    case = Case(tokens=1536)  # the valid rows nearly fill the peers' block of 2048
    ours = [counter(case, contender) for contender in ("v2 in the layer", "v2 alone")]
    peers = [counter(case, contender) for contender in ("tpu-inference", "tokamax")]
    for measure in ("bytes", "instructions", "busiest"):
        assert max(getattr(count, measure) for count in ours) < min(
            getattr(count, measure) for count in peers
        )


@pytest.mark.peers
def test_v2_shares_bunched_routes_more_evenly_than_the_peers():
    case = Case(tokens=2048, routing="padded")
    ours, *peers = (
        traffic.count_gather_reduce(case, contender).imbalance
        for contender in ("v2 in the layer", "tpu-inference", "tokamax")
    )
    assert ours < min(peers)
