"""The TensorCore router, against XLA's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from tpu_moe_kernels.interface.operands import RouterOptions
from tpu_moe_kernels.simulator import check_hardware_rules, lower_for_chip, simulate
from tpu_moe_kernels.simulator.chips import ALL_CHIPS
from tpu_moe_kernels.tpu.tensor_core.chip import chip_info
from tpu_moe_kernels.tpu.tensor_core.route import NAME, most_experts, route
from tpu_moe_kernels.xla import routing

on_v7x = functools.partial(route, chip=chip_info("TPU7x"))
GROUPED = RouterOptions(top_k=6, score="sqrtsoftplus", groups=(8, 3), scale=2.5)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(logits, options, bias=None, valid=None, router=on_v7x):
    with simulate("v7x"):
        ids, weights = jax.jit(router, static_argnums=1)(logits, options, bias, valid)
    expected_ids, expected_weights = jax.jit(routing.route, static_argnums=1)(logits, options, bias, valid)
    np.testing.assert_array_equal(ids, expected_ids, strict=True)
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-6, strict=True)
    return np.asarray(ids)


def inputs(tokens, experts, dtype="bfloat16"):
    """Logits, a bias and a mask. Quarters make many ties."""
    rng = np.random.default_rng(tokens)
    logits, bias = (np.round(4 * rng.normal(size=shape)) / 4 for shape in ((tokens, experts), experts))
    return logits.astype(dtype), bias.astype(np.float32) / 8, rng.random(tokens) < 0.8


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "dtype"),
    [
        (130, 300, 10, "bfloat16"),
        (1, 5, 5, "float16"),
        slow(3, 1, 1, "float32"),
        slow(257, 2048, 8, "float32"),
        slow(9, 136, 130, "float8_e4m3fn"),
    ],
)
def test_any_shape_and_dtype(tokens, experts, top_k, dtype):
    check(inputs(tokens, experts, dtype)[0], RouterOptions(top_k=top_k))


@pytest.mark.parametrize(
    ("options", "has_bias"),
    [
        (GROUPED, True),
        (RouterOptions(top_k=6, score="sigmoid", renormalize=False, groups=(160, 9)), False),
        slow(RouterOptions(top_k=6, groups=(4, 2)), False),
        slow(RouterOptions(top_k=6, renormalize=False), True),
        slow(RouterOptions(top_k=8, score="sigmoid", groups=(80, 4), scale=0.0), True),
    ],
)
def test_options(options, has_bias):
    logits, bias, valid = inputs(37, 160)
    check(logits, options, bias if has_bias else None, valid)


@pytest.mark.parametrize(
    "options",
    [
        RouterOptions(top_k=12),
        RouterOptions(top_k=5, score="sigmoid", groups=(4, 2)),
        slow(RouterOptions(top_k=5, score="sqrtsoftplus", groups=(4, 2))),
        slow(RouterOptions(top_k=5, groups=(4, 2))),
    ],
)
def test_zeros_infinities_and_nans(options):
    values = np.float32([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, -np.nan])
    logits = np.random.default_rng(0).choice(values, (200, 12))
    logits[: len(values)] = values[:, None]
    bias = np.float32([0, -np.inf, -np.inf] * 3 + [np.inf, 0, -np.inf]) if options.groups else None
    ids = check(logits, options, bias)
    assert all(len(set(chosen)) == options.top_k for chosen in ids)


def test_a_nan_of_either_sign_is_chosen_first():
    logits = np.float32([[np.inf, -np.nan, 0, np.nan]])
    assert check(logits, RouterOptions(top_k=3)).tolist() == [[1, 3, 0]]


@pytest.mark.versions
def test_inside_shard_map_with_64_bit_types():
    mesh, split = jax.make_mesh((2,), ("tokens",), (AxisType.Auto,)), PartitionSpec("tokens")

    def router(logits, options, bias, valid):
        specs = {"in_specs": (split, PartitionSpec(), split), "out_specs": split}
        return jax.shard_map(lambda x, *rest: on_v7x(x, options, *rest), mesh=mesh, **specs)(
            logits, bias, valid
        )

    logits, bias, valid = inputs(6, 24, "float64")
    with jax.enable_x64(True):
        check(logits, GROUPED, bias, valid, router)


@pytest.mark.versions
@pytest.mark.parametrize("chip", ALL_CHIPS, ids=lambda chip: chip.name)
def test_the_most_experts_lower_and_keep_the_rules(chip):
    experts = most_experts(chip.info) // 8 * 8
    options = RouterOptions(top_k=experts // 2, score="sqrtsoftplus", groups=(8, 4))
    arrays = jax.ShapeDtypeStruct((262_144, experts), jnp.float16), jnp.zeros(experts)

    def router(logits, bias):
        return route(logits, options, bias, None, chip=chip.info)

    assert experts >= 2048
    with jax.enable_x64(chip.name == "v6e"):
        assert [kernel.name for kernel in check_hardware_rules(router, *arrays, chip=chip.name)] == [NAME]
        program = lower_for_chip(router, *arrays, chip=chip.name).as_text()
    assert "tpu_custom_call" in program and "chlo.top_k" not in program and "stablehlo.sort" not in program
