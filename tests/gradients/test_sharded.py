"""Gradients on eight CPU devices."""

import collections
import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.gradients import dense
from tests.inputs import normal, random_layer, routing_of, scalar_experts, unit_rows
from tests.parallel.meshes import SHARDINGS, awkward_layer, compiled_collectives, make_mesh, split, spread
from tpu_moe import fused_moe_gmm

QUICK = {("dp_attention", True)}


def check(parallel, arguments, dtype="float32"):
    def layer(x, experts, routing, shared=None):
        y = fused_moe_gmm(x, experts, routing, shared=shared, parallel=parallel)
        return y if parallel.reduce else y.sum(axis=0)

    dy = dense.cotangent_like(arguments[0])
    wanted = dense.expected(dense.layer, arguments, dy)
    with jax.set_mesh(parallel.mesh):
        dense.assert_trees_close(dense.pulled_back(layer, arguments, dy), wanted, dtype)


@pytest.mark.parametrize(
    ("name", "explicit"),
    [
        pytest.param(*case, marks=pytest.mark.versions if case in QUICK else pytest.mark.slow)
        for case in ((name, explicit) for name in SHARDINGS for explicit in (False, True))
    ],
)
def test_every_sharding(name, explicit):
    check(spread(name, explicit), awkward_layer(0, "float32"))


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("dp_attention_tp", "bfloat16", {"chunk_tokens": 8}),
        pytest.param("dp_attention", "bfloat16", {}, marks=pytest.mark.slow),
        pytest.param("tp", "float16", {}, marks=pytest.mark.slow),
        pytest.param("dp_ep_tp", "float32", {"reduce": False}, marks=pytest.mark.slow),
    ],
)
def test_chunks_narrow_types_and_unreduced_parts(name, dtype, options):
    check(spread(name, **options), random_layer(1, dtype, 64, 32, 32, num_experts=8, biases=True), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "version"), [("v5p", "v2"), ("v7x", "one_hot")])
def test_on_simulated_tpus(chip, version):
    with tpu_moe.simulate(chip) as run, tpu_moe.kernel_versions(gather=version, gather_reduce=version):
        check(spread("dp_attention_tp"), random_layer(2, "bfloat16", 32, 128, 256), "bfloat16")
    on_sparse_core = {"ragged_gather_v2", "ragged_gather_reduce_v2"} if version == "v2" else set()
    assert {kernel.name for kernel in run.kernels} == on_sparse_core


@pytest.mark.slow
def test_checkpoint_and_vmap_on_a_mesh():
    x, experts, routing = random_layer(8, "float32", 32, 24, 16, num_experts=8)
    x, routing = jax.tree.map(lambda a: a.reshape(2, 16, -1), (x, routing))
    layer = functools.partial(fused_moe_gmm, parallel=spread("dp_attention_tp"))
    arguments, dy = (x, experts, routing), dense.cotangent_like(x)
    actual = dense.pulled_back(jax.checkpoint(jax.vmap(layer, (0, None, 0))), arguments, dy)
    dense.assert_trees_close(actual, dense.expected(dense.layer, arguments, dy), "float32")


def test_a_step_on_placed_experts_is_the_same_step():
    """The tensor shards are padded, and each has a place for down's bias. Neither may start to count."""
    parallel = spread("ep_tp")
    x, experts, routing = random_layer(3, "float32", 16, 24, 19, num_experts=5, biases=True)

    @functools.partial(jax.jit, static_argnums=0)
    def after_a_step(layer, experts):
        gradient = jax.grad(lambda experts: (layer(x, experts, routing) * x).sum())(experts)
        return layer(x, jax.tree.map(lambda a, g: a - 0.05 * g, experts, gradient), routing)

    actual = after_a_step(
        functools.partial(fused_moe_gmm, parallel=parallel), tpu_moe.place(experts, parallel)
    )
    dense.assert_trees_close(actual, after_a_step(dense.layer, experts), "float32")


@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_placed_master_weights_are_cast_where_they_are(explicit):
    parallel = spread("ep_tp", explicit)
    experts = random_layer(3, "bfloat16", 16, 24, 19, num_experts=5, biases=True)[1]
    masters = tpu_moe.place(experts.astype("float32"), parallel)
    jax.tree.map(np.testing.assert_array_equal, masters.astype("bfloat16"), tpu_moe.place(experts, parallel))
    assert compiled_collectives(lambda masters: masters.astype("bfloat16"), masters) == []


def test_padding_that_only_the_mask_marks_reaches_no_gradient():
    x, experts, routing = random_layer(4, "float32", 16, 8, 8)
    valid = np.arange(16) < 9
    masked = tpu_moe.Routing(routing.ids, routing.weights, valid=valid)
    dropped = tpu_moe.Routing(np.where(valid[:, None], routing.ids, -1), routing.weights, valid=valid)
    layer, dy = functools.partial(fused_moe_gmm, parallel=spread("dp")), dense.cotangent_like(x)
    actual = dense.pulled_back(layer, (x.at[9:].set(jnp.nan), experts, masked), dy)
    dense.assert_trees_close(actual, dense.expected(dense.layer, (x, experts, dropped), dy), "float32")


@pytest.mark.parametrize("chip", [None, pytest.param("v7x", marks=pytest.mark.slow)])
def test_a_model_may_train_under_strict_promotion_rules(chip):
    x, experts, _, shared = awkward_layer(5, "bfloat16", 16, 128)
    parallel, logits = spread("dp_attention_tp"), np.ones((16, 11), jnp.bfloat16)

    def loss(x, experts, shared, logits):
        routing = tpu_moe.route(logits, 2, bias=logits[0], groups=(11, 4), parallel=parallel)
        y = fused_moe_gmm(x, experts, routing, shared=shared, parallel=parallel)
        normed = tpu_moe.fused_add_rmsnorm(y, x, x[0])[0]
        return normed.sum(dtype=jnp.float32) + tpu_moe.load_balancing_loss(logits, routing)

    arguments = x, experts, shared, logits
    with (
        tpu_moe.simulate(chip) if chip else contextlib.nullcontext(),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        gradients = jax.jit(jax.grad(loss, range(4))).lower(*arguments).out_info
        jax.eval_shape(lambda experts: experts.quantize("int4", zero_point=True), experts)
    assert [a.shape for a in jax.tree.leaves(gradients)] == [a.shape for a in jax.tree.leaves(arguments)]


@pytest.mark.versions
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.slow
def test_the_router_and_its_loss(explicit):
    parallel, rng = spread("dp_ep", explicit), np.random.default_rng(4)
    logits, d_weights = normal(rng, (16, 8), "float32"), normal(rng, (16, 2), "float32")

    def loss(logits, parallel=None):
        routing = tpu_moe.route(logits, 2, valid=np.arange(16) != 3, parallel=parallel)
        return (routing.weights * d_weights).sum() + tpu_moe.load_balancing_loss(logits, routing)

    wanted = jax.jit(jax.grad(loss))(logits)
    with jax.set_mesh(parallel.mesh):
        actual = jax.jit(jax.grad(functools.partial(loss, parallel=parallel)))(split(parallel, logits))
    dense.assert_trees_close(actual, wanted, "float32")


@pytest.mark.versions
def test_inside_the_callers_own_shard_map():
    @functools.partial(
        jax.shard_map,
        mesh=make_mesh({"d": 2, "e": 2}),
        in_specs=(jax.P("d"), jax.P("e"), jax.P("d")),
        out_specs=jax.P("d"),
    )
    def layer(x, experts, routing):
        return jax.lax.psum(
            fused_moe_gmm(x, experts, routing, expert_offset=2 * jax.lax.axis_index("e")), "e"
        )

    arguments = random_layer(5, "float32")
    dy = dense.cotangent_like(arguments[0])
    wanted = dense.expected(dense.layer, arguments, dy)
    dense.assert_trees_close(dense.pulled_back(layer, arguments, dy), wanted, "float32")


@pytest.mark.slow
def test_weight_gradients_are_summed_over_the_token_shards_once():
    parallel = spread("dp", chunk_tokens=2)
    x, experts, routing = random_layer(6, "float32", 64, 16, 8)
    gradient = jax.grad(lambda experts: jnp.vdot(fused_moe_gmm(x, experts, routing, parallel=parallel), x))
    collectives = compiled_collectives(gradient, parallel.replicate(experts))
    assert collectives == [("all-reduce", "f32", experts.up.size)] * 3


@pytest.mark.parametrize(
    ("name", "explicit", "dtype", "chunk_tokens"),
    [
        pytest.param("dp_attention", False, "bfloat16", 8, marks=pytest.mark.versions),
        ("dp", True, "float16", None),
        ("ep", True, "bfloat16", 8),
        pytest.param("tp", False, "bfloat16", None, marks=pytest.mark.slow),
    ],
)
def test_gradients_are_summed_over_devices_in_float32(name, explicit, dtype, chunk_tokens):
    """A CPU's collectives add in float32 whatever they are given, so this reads the program."""
    parallel = spread(name, explicit, chunk_tokens=chunk_tokens)
    x, experts, routing, shared = awkward_layer(9, dtype, 32, intermediate=16, num_experts=8)
    shared = random_layer(9, dtype, 1, 24, 16, num_experts=1)[1], shared[1]

    def loss(x, experts, shared):
        return fused_moe_gmm(x, experts, routing, shared=shared, parallel=parallel, out_dtype="float32").sum()

    with jax.set_mesh(parallel.mesh):
        sums = summed_shapes(jax.grad(loss, (0, 1, 2)), x, experts, shared)
    # Only one tensor shard has a gradient for down's bias, so that sum is exact.
    assert sums["f32"] and set(sums["bf16"] + sums["f16"]) <= ({"8x24"} if name == "tp" else set())


@pytest.mark.parametrize(
    ("name", "chunk_tokens"),
    [("ep", None), ("dp", None), ("dp_attention", 8)],
)
@pytest.mark.slow
def test_float16_parts_may_overflow_where_their_sum_fits(name, chunk_tokens):
    """The two experts cancel in x's gradient, and the two halves of the tokens in the weights'."""
    experts = scalar_experts([(32, 1 / 32, 40000), (32, 1 / 32, -39000)] + [(1, 1, 1)] * 6, "float16")
    arguments = unit_rows(32, "float16"), experts, routing_of([[0, 1]] * 32, 1.0)
    dy = unit_rows(32, "float16") * np.repeat([1, -1 + 2**-10], 16).astype(np.float16)[:, None]

    def gradients(parallel):
        layer = functools.partial(fused_moe_gmm, routing=arguments[2], parallel=parallel)
        return jax.jit(lambda x, experts: jax.vjp(layer, x, experts)[1](dy))(*arguments[:2])

    parts, whole = (jax.tree.leaves(gradients(p)) for p in (spread(name, chunk_tokens=chunk_tokens), None))
    assert parts[0][0, 0] == pytest.approx(2000, rel=0.01)
    for actual, wanted in zip(parts, whole, strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(actual, wanted, rtol=2e-3)


def test_gradients_are_summed_in_float32_inside_the_callers_own_shard_map():
    x, experts, routing = random_layer(10, "bfloat16", 16)
    specs = {"in_specs": (jax.P("d"), jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    layer = jax.shard_map(fused_moe_gmm, mesh=make_mesh({"d": 8}), **specs)
    sums = summed_shapes(jax.grad(lambda experts: layer(x, experts, routing)[0, 0]), experts)
    assert sums == {"f32": ["4x128x128"] * 3}


def summed_shapes(function, *arguments):
    """For each dtype, the shapes that the lowered program sums over devices."""
    text, shapes = jax.jit(function).lower(*arguments).as_text(), collections.defaultdict(list)
    pattern = r'"stablehlo\.(?:all_reduce|reduce_scatter)".*?\) -> tensor<([\dx]+)x(\w+)>'
    for shape, dtype in re.findall(pattern, text, re.S):
        shapes[dtype].append(shape)
    return shapes


@pytest.mark.slow
def test_gradients_are_summed_over_chunks_in_float32():
    parallel = tpu_moe.Parallel(make_mesh({"d": 1}), token_axis="d", chunk_tokens=2)
    check(parallel, random_layer(11, "bfloat16", 256, 32, 32, num_experts=2, biases=True), "bfloat16")


@pytest.mark.slow
def test_float32_sums_cost_nothing_where_no_weight_is_trained():
    x, experts, routing = random_layer(12, "bfloat16", 64, num_experts=64)
    layer = functools.partial(fused_moe_gmm, parallel=spread("dp", chunk_tokens=2))
    for function in (layer, jax.grad(lambda *arguments: layer(*arguments)[0, 0])):
        memory = jax.jit(function).lower(x, experts, routing).compile().memory_analysis()
        assert memory.temp_size_in_bytes < experts.up.nbytes


def test_an_fp8_gather_is_refused():
    x, experts, routing = random_layer(7, "bfloat16", 16, num_experts=8)
    parallel = spread("dp_attention", gather_dtype=jnp.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match="leave activation_dtype and gather_dtype out"):
        jax.eval_shape(jax.grad(lambda x: fused_moe_gmm(x, experts, routing, parallel=parallel).sum()), x)
