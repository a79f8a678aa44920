"""The matmul's HBM traffic, counted from its real grid and index maps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from benchmarks import tensor_core_traffic as traffic
from tpu_moe.shapes import LayerShape

QWEN = LayerShape.from_file(traffic.CONFIGS / "Qwen3.5-397B-A17B.json")


def test_a_block_counts_when_its_index_changes_and_only_inside_its_array():
    def call(x, _):
        return pl.pallas_call(
            lambda x, out: None,
            out_shape=x,
            grid=(2, 3),
            in_specs=[pl.BlockSpec((8, 128), lambda i, j: (j, 0))],
            out_specs=pl.BlockSpec((16, 128), lambda i, j: (i, 0)),
        )(x)

    x = jax.ShapeDtypeStruct((20, 128), jnp.float32)
    assert traffic.count(call, x, group_sizes=np.int32([0])).total == (2 + 1) * 20 * 128 * 4


@pytest.mark.parametrize(
    ("chip", "tokens", "skew", "depth", "width", "parts"),
    [
        ("v7x", 8192, 0.0, 4096, 1024, 2),
        pytest.param("v5p", 8192, 1.0, 1024, 4096, 1, marks=pytest.mark.slow),
        pytest.param("v6e", 16, 0.0, 4096, 1024, 2, marks=pytest.mark.slow),
    ],
)
def test_each_active_expert_is_read_once(chip, tokens, skew, depth, width, parts):
    sizes = traffic.random_group_sizes(QWEN, tokens, shards=8, skew=skew)
    counts = traffic.compare(chip, tokens * QWEN.top_k, depth, width, parts, sizes)
    ours = counts.pop("ours")
    minimum = counts.pop("minimum")
    assert ours.weights == minimum.weights
    assert ours.total <= 1.15 * minimum.total
    assert all(ours.total <= megablox.total for megablox in counts.values())


@pytest.mark.slow
def test_the_benchmark_prints_a_row_for_each_token_count(capsys):
    traffic.main(["--model", "gpt-oss-20b", "--shards", "1", "--tokens", "64"])
    tokens, minimum, ours, *_ = capsys.readouterr().out.splitlines()[-1].replace(",", "").split()
    assert tokens == "64"
    assert int(minimum) <= int(ours) <= 1.05 * int(minimum)
