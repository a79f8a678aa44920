"""The version `one_hot`: when it runs, and that its products with zero carry nothing between rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.inputs import normal, random_layer, routing_of
from tests.targets import Target, as_floats, assert_close
from tests.tpu.test_lowering import QWEN, layer_arguments, steps
from tpu_moe import fused_moe_gmm, ragged_gather, ragged_gather_reduce, reference
from tpu_moe.shapes import LayerShape

ONE_HOT = Target("tpu", emulated=True, chip="v7x", version="one_hot", dtype="bfloat16")


@pytest.fixture(autouse=True)
def no_versions_set(set_versions):
    set_versions(None, None)


def movers(tokens, shape=LayerShape(256, 128, 8, 2), chip="v7x"):  # noqa: B008
    found = steps(chip, layer_arguments(chip, shape, tokens))
    return [name for name in found if "gmm" not in name and "sort" not in name]


def test_it_is_the_default_up_to_512_routes_and_adds_no_launch():
    assert movers(256) == movers(16, QWEN) == movers(256, chip="v5e") == []
    assert movers(257) == ["ragged_gather_v2", "ragged_gather_reduce_v2"]


def test_a_version_that_is_set_holds_at_every_size(set_versions):
    set_versions("v2", None)
    assert movers(1) == ["ragged_gather_v2"]
    set_versions("one_hot", "v1")
    assert movers(8192) == ["tensor_core_one_hot_gather", "ragged_gather_reduce_v1"]
    with tpu_moe.kernel_versions(gather_reduce="one_hot"):
        assert movers(8192) == ["tensor_core_one_hot_gather", "tensor_core_one_hot_reduce"]


def test_rows_too_wide_to_move_inside_the_matmul_move_beside_it():
    assert movers(8, LayerShape(200_000, 128, 2, 1)) == ["tensor_core_one_hot_gather"]


@pytest.mark.versions
@pytest.mark.parametrize(("tokens", "dtype"), [(200, "bfloat16"), (300, "float32")])
def test_the_layer_with_many_routes_on_a_shard(tokens, dtype):
    x, experts, routing = random_layer(0, dtype, tokens, hidden=640)
    y = ONE_HOT.run(fused_moe_gmm, x, experts, routing, expert_offset=1)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing, expert_offset=1), dtype)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_tokens_broken_value_reaches_no_other(value):
    x, experts, routing = random_layer(0, "bfloat16")
    clean, broken = (
        as_floats(ONE_HOT.run(fused_moe_gmm, a, experts, routing)) for a in (x, x.at[3, 5].set(value))
    )
    assert not np.isfinite(broken[3]).any()
    np.testing.assert_array_equal(np.delete(broken, 3, 0), np.delete(clean, 3, 0))


def test_nor_does_a_broken_route_weight():
    x, experts, _ = random_layer(0, "bfloat16", tokens=2)
    y = as_floats(
        ONE_HOT.run(fused_moe_gmm, x, experts, routing_of([[0, 1], [1, -1]], [[np.nan, 1], [1, np.nan]]))
    )
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn", "float16", "float32"])
def test_the_gather_moves_every_bit_between_blocks(dtype):
    rng, unsigned = np.random.default_rng(0), f"uint{jax.dtypes.itemsize_bits(dtype)}"
    words = rng.integers(0, jnp.iinfo(unsigned).max, (600, 520), endpoint=True).astype(jnp.dtype(unsigned))
    indices = rng.integers(0, len(words), 530)
    out = ONE_HOT.run(ragged_gather, jnp.asarray(words.view(jnp.dtype(dtype))), indices, 0, len(indices))
    np.testing.assert_array_equal(np.asarray(out).view(words.dtype), words[indices])


def test_the_reduce_between_blocks_keeps_infinity_in_its_own_column():
    rng = np.random.default_rng(0)
    x, indices = normal(rng, (600, 130), "float32").at[599, 7].set(-np.inf), rng.permutation(600)
    arguments = x, indices, rng.uniform(0.5, 1, 600).astype("float32"), indices % 5 > 0, 3
    out = ONE_HOT.run(ragged_gather_reduce, *arguments)
    assert np.isinf(as_floats(out)).sum() == 1
    np.testing.assert_allclose(out, reference.ragged_gather_reduce(*arguments), atol=1e-6)
