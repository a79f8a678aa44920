"""Every kernel and version against the reference, at production sizes on a TPU: `pytest -m tpu`.

RAGGED_GATHER_VERSION and RAGGED_GATHER_REDUCE_VERSION narrow the versions. The same tests run shrunk under
`simulate`, so that they are known to be right before a chip runs them.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tpu_moe import backends, reference
from tpu_moe_kernels.interface.backend import Problem

FP8 = jnp.float8_e4m3fn
DTYPES = (jnp.bfloat16, jnp.float32)
PAIRS = backends.versions_to_cover()
GATHERS, REDUCES = (list(dict.fromkeys(versions)) for versions in zip(*PAIRS, strict=True))


@pytest.fixture(
    params=[pytest.param("chip", marks=pytest.mark.tpu), pytest.param("v7x", marks=pytest.mark.slow)]
)
def size(request):
    """`size(on a chip, in the simulator)`."""
    if request.param == "chip":
        yield lambda large, small: large
    else:
        with tpu_moe.simulate(request.param):
            yield lambda large, small: small


def normal(seed, shape, dtype, scale=1.0):
    return (jax.random.normal(jax.random.key(seed), shape) * scale).astype(dtype)


def assert_close(actual, expected, dtype):
    actual, tolerance = np.asarray(actual), reference.TOLERANCES[jnp.dtype(dtype).name]
    assert reference.relative_error(actual, expected) <= tolerance
    assert max(map(reference.relative_error, actual, expected)) <= 4 * tolerance


def check_layer(tokens, hidden, inner, count, top_k, dtype, convert=lambda experts: experts, **options):
    """The second of four expert shards. The reference takes a sample of the tokens, the last included."""
    w1 = normal(0, (count, hidden, 2 * inner), dtype, hidden**-0.5)
    w2 = normal(1, (count, inner, hidden), dtype, inner**-0.5)
    biases = {
        "w1_bias": normal(2, (count, 2 * inner), dtype, 0.1),
        "w2_bias": normal(3, (count, hidden), dtype, 0.1),
    }
    experts = convert(tpu_moe.Experts.from_fused(w1, w2, **biases))
    x = normal(4, (tokens, hidden), dtype)
    routing = tpu_moe.route(normal(5, (tokens, 4 * count), jnp.float32), top_k)
    y = tpu_moe.fused_moe_gmm(x, experts, routing, expert_offset=count, backend="tpu", **options)

    sample = np.unique(np.linspace(0, tokens - 1, 256).astype(int))
    sampled = tpu_moe.Routing(routing.ids[sample], routing.weights[sample])
    expected = reference.fused_moe_gmm(x[sample], experts, sampled, expert_offset=count, **options)
    assert expected.any()
    assert_close(y[sample], expected, options.get("activation_dtype") or dtype)


@pytest.mark.parametrize("reduce", REDUCES)
@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_layer(size, dtype, gather, reduce):
    with tpu_moe.kernel_versions(gather=gather, gather_reduce=reduce):
        for tokens in size((3, 300, 8192), (19,)):
            check_layer(tokens, *size((4096, 1024, 64, 10), (384, 128, 4, 10)), dtype)


@pytest.mark.parametrize(
    ("format", "options", "activation_dtype"),
    [
        ("fp8", {}, None),
        ("fp8", {}, FP8),
        ("fp8", {"block_shape": (None, 1)}, FP8),
        ("int8", {}, None),
        ("int4", {"block_shape": (32, 1), "zero_point": True}, None),
        ("int4", {}, FP8),
        ("mxfp4", {}, None),
        ("nvfp4", {}, None),
    ],
)
def test_quantised_experts(size, format, options, activation_dtype):
    large = [(8192, 4096, 1024, 16, 10), (300, 2880, 2880, 8, 4), (16, 4096, 1024, 16, 10)]
    quantize = functools.partial(tpu_moe.Experts.quantize, format=format, **options)
    # The shared tests and `tpu-moe check` simulate each format in the other versions.
    for gather, reduce in size(PAIRS, PAIRS[-1:]):
        with tpu_moe.kernel_versions(gather=gather, gather_reduce=reduce):
            for shape in size(large, [(19, 320, 320, 2, 4)]):
                check_layer(*shape, jnp.bfloat16, quantize, activation_dtype=activation_dtype)


@pytest.mark.parametrize(("gather", "reduce"), PAIRS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gathers_alone(size, dtype, gather, reduce):
    tokens, hidden, top_k = size((2048, 7168, 8), (24, 256, 8))
    rng = np.random.default_rng(0)
    x, indices = normal(0, (tokens, hidden), dtype), rng.integers(0, tokens, tokens * top_k)
    valid = slice(3, len(indices) - 5)
    rows = tpu_moe.ragged_gather(x, indices, valid.start, valid.stop, version=gather, backend="tpu")
    np.testing.assert_array_equal(np.asarray(rows)[valid], np.asarray(x)[indices[valid]])

    arguments = x, indices, rng.random(len(indices), np.float32), rng.random(len(indices)) < 0.3, top_k
    sums = tpu_moe.ragged_gather_reduce(*arguments, version=reduce, backend="tpu")
    assert_close(sums, reference.ragged_gather_reduce(*arguments), dtype)


@pytest.mark.parametrize(
    "options", [{}, {"score": "sigmoid", "groups": (8, 4)}, {"score": "sqrtsoftplus", "groups": (10, 3)}]
)
def test_the_router(size, options):
    # Few distinct values, so that the ranking has exact ties and no near ones that rounding could turn.
    logits = np.random.default_rng(0).integers(-64, 64, size((8200, 520), (19, 80))).astype(np.float32) / 16
    routing = tpu_moe.route(logits, 10, backend="tpu", **options)
    ids, weights = reference.route(logits, 10, **options)
    np.testing.assert_array_equal(routing.ids, ids)
    assert_close(routing.weights, weights, jnp.float32)


@pytest.mark.parametrize("num_experts", [64, 3000])
def test_the_sort(size, num_experts):
    ids = np.random.default_rng(0).integers(-1, num_experts, size((262_144, 10), (19, 10)), np.int32)
    backend = backends.choose("tpu", Problem(("sort_routes",), jnp.bfloat16, experts=num_experts))
    routes = jax.jit(lambda ids: backend.sort_routes(ids, num_experts, None))(ids)
    order = np.argsort(np.where(ids < 0, num_experts, ids), axis=None, kind="stable")
    np.testing.assert_array_equal(routes.group_sizes, np.bincount(ids[ids >= 0], minlength=num_experts))
    np.testing.assert_array_equal(routes.route_of_row, order)
    np.testing.assert_array_equal(routes.row_of_route, np.where(ids < 0, -1, order.argsort().reshape(-1, 10)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_norm_and_the_sum(size, dtype):
    tokens, hidden = size((2050, 7168), (35, 200))
    arguments = *normal(0, (2, tokens, hidden), dtype), normal(1, (hidden,), jnp.float32)
    results = tpu_moe.fused_add_rmsnorm(*arguments, backend="tpu")
    for result, expected in zip(results, reference.fused_add_rmsnorm(*arguments), strict=True):
        assert_close(result, expected, dtype)

    terms = normal(2, (tokens, 10, hidden), dtype)
    assert_close(
        tpu_moe.moe_sum_reduce(terms, 2.5, backend="tpu"), reference.moe_sum_reduce(terms, 2.5), dtype
    )


@pytest.mark.parametrize("version", GATHERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_pre_reorder(size, dtype, version):
    tokens, hidden, top_k = size((2050, 7168, 8), (35, 200, 4))
    ids = np.random.default_rng(0).integers(0, 32, (tokens, top_k))
    rows = ids.ravel().argsort().argsort().reshape(ids.shape) + 7
    out = normal(1, (ids.size + 9, hidden), dtype)
    arguments = normal(0, (tokens, hidden), dtype), rows, ids, jnp.linspace(0.2, 1, 8), 8, 15
    with tpu_moe.kernel_versions(gather=version):
        result = tpu_moe.ep_moe_pre_reorder(*arguments, out=out, backend="tpu")
    assert_close(result, reference.ep_moe_pre_reorder(*arguments, out=out), dtype)


@pytest.mark.slow
def test_with_no_tpu_pytest_says_why_nothing_ran(set_versions):
    set_versions("v1", "v2")
    tests = f"{__file__}::test_the_layer", f"{Path(__file__).parents[1] / 'test_routing.py'}::test_top_k"
    command = [sys.executable, "-m", "pytest", "-v", "-m", "tpu", *tests]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    assert "No test ran, since JAX has no TPU here: JAX_PLATFORMS is 'cpu'" in printed
    selected = [line for line in printed.splitlines() if "SKIPPED" in line]
    assert selected and all("v1-v2" in line for line in selected)
