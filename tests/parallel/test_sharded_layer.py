"""Each sharding gives the one-device reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import tpu_moe
from tests.inputs import (
    array,
    experts_returning,
    normal,
    random_layer,
    routing_of,
    scalar_experts,
    unit_rows,
)
from tests.parallel.meshes import SHARDINGS, awkward_layer, make_mesh, placed_shared, split, spread
from tests.targets import Target, as_floats, assert_close
from tpu_moe import fused_moe_gmm, place, reference
from tpu_moe.parallel.layer import MOST_BFLOAT16_TERMS

FP8 = jnp.float8_e4m3fn
slow = pytest.mark.slow


def simulated(version, chip="v7x"):
    return Target("tpu", emulated=True, chip=chip, version=version)


def each_sharding(*quick):
    return [pytest.param(name, marks=[] if name in quick else [slow]) for name in SHARDINGS]


@pytest.mark.parametrize(
    "name", each_sharding("ep", "tp", "dp", "dp_attention", "dp_attention_tp", "two_expert_axes")
)
def test_sizes_that_the_mesh_does_not_divide(name):
    x, experts, routing, shared = awkward_layer(0, "float32")
    parallel = spread(name)
    y = fused_moe_gmm(
        x, place(experts, parallel), routing, shared=placed_shared(shared, parallel), parallel=parallel
    )
    assert_close(y, reference.fused_moe_gmm(x, experts, routing, shared=shared), "float32")


@pytest.mark.parametrize(
    ("name", "version", "chip"),
    [
        pytest.param("dp_attention", "v2", "v7x", marks=pytest.mark.versions),
        ("dp_attention_tp", "v1", "v6e"),
        *(
            pytest.param(name, version, chip, marks=slow)
            for name in ("ep", "tp", "dp", "dp_ep_tp", "tokens_on_every_axis")
            for version, chip in (("v1", "v7x"), ("v2", "v5p"))
        ),
        pytest.param("dp_attention", "v1", "v5p", marks=slow),
        pytest.param("dp_attention_tp", "v2", "v6e", marks=slow),
    ],
)
def test_under_the_simulator(name, version, chip):
    x, experts, routing, shared = awkward_layer(1, "bfloat16", hidden=128, intermediate=160)
    parallel, target = spread(name, explicit=version == "v2"), simulated(version, chip)
    with target.active():
        weights = {"experts": place(experts, parallel), "shared": placed_shared(shared, parallel)}
    y = target.run(fused_moe_gmm, x, routing=routing, parallel=parallel, **weights)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing, shared=shared), "bfloat16")


def test_a_shard_moves_only_the_rows_of_its_own_routes():
    x, experts, _ = random_layer(2, "float32", tokens=64, num_experts=4)
    routing = routing_of(np.tile([2, 3], (64, 1)), 0.5)
    parallel = tpu_moe.Parallel(make_mesh({"e": 2}), token_axis="e", expert_axis="e")
    with tpu_moe.simulate("v7x") as run, tpu_moe.kernel_versions(gather="v2"):
        y = jax.block_until_ready(fused_moe_gmm(x, experts, routing, parallel=parallel))
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")
    idle, busy = sorted(
        kernel.hbm_bytes_written for kernel in run.kernels if kernel.name == "ragged_gather_v2"
    )
    assert idle == 0 and busy >= 2 * x.nbytes


@pytest.mark.versions
@pytest.mark.parametrize("tokens_are", ["split", "on one device"])
def test_explicit_axes_keep_the_type_of_x(tokens_are):
    x, experts, routing = random_layer(3, "float32", tokens=16, hidden=24, intermediate=16)
    parallel, expected = (
        spread("dp_attention_tp", explicit=True),
        reference.fused_moe_gmm(x, experts, routing),
    )
    x = x.reshape(4, 4, 24)
    if tokens_are == "split":
        x, routing = split(parallel, (x, routing))
    with jax.set_mesh(parallel.mesh if tokens_are == "split" else None):
        y = jax.jit(lambda *a: fused_moe_gmm(*a, parallel=parallel))(x, place(experts, parallel), routing)
    assert jax.typeof(y).sharding.spec == jax.typeof(x).sharding.spec
    assert_close(y, expected.reshape(x.shape), "float32")


@pytest.mark.parametrize(
    ("name", "chunk_tokens", "chunks"), [("dp_attention", 8, 5), pytest.param("dp_ep_tp", 10, 2, marks=slow)]
)
def test_chunks(name, chunk_tokens, chunks):
    x, experts, routing, shared = awkward_layer(4, "float32", tokens=37, num_experts=8)
    parallel = spread(name, chunk_tokens=chunk_tokens)
    assert parallel.chunks(37)[0] == chunks
    y = fused_moe_gmm(x, experts, routing, shared=shared, parallel=parallel)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing, shared=shared), "float32")


@pytest.mark.parametrize(
    ("name", "tokens", "explicit"),
    [("tokens_on_every_axis", 21, True), pytest.param("dp_ep", 8, False, marks=slow)],
)
def test_the_reduction_can_be_left_to_the_caller(name, tokens, explicit):
    x, experts, routing, shared = awkward_layer(5, "float32", tokens, num_experts=4)
    parallel = spread(name, explicit, reduce=False, chunk_tokens=8)
    parts = fused_moe_gmm(x, experts, routing, shared=shared, parallel=parallel)
    assert parts.shape == (4, *x.shape)
    assert {shard.data.shape[0] for shard in parts.addressable_shards} == {1}
    assert_close(parts.sum(axis=0), reference.fused_moe_gmm(x, experts, routing, shared=shared), "float32")


def test_tokens_gathered_in_fp8():
    x, experts, routing = random_layer(6, "float32", tokens=8, hidden=160, intermediate=16, num_experts=8)
    y = fused_moe_gmm(x, experts, routing, parallel=spread("dp_attention", gather_dtype=FP8))
    assert_close(y, reference.fused_moe_gmm(reference.round_rows_to_fp8(x), experts, routing), "float32")


@pytest.mark.parametrize("target_", [Target("xla"), pytest.param(simulated("v2"), marks=slow)], ids=str)
def test_fp8_activations_are_rounded_as_on_one_device(target_):
    x, experts, routing, shared = awkward_layer(7, "bfloat16", hidden=128, intermediate=320, num_experts=4)
    x = x.at[2].set(jnp.nan)
    parallel, options = spread("dp_attention_tp"), {"activation_dtype": FP8}
    experts = experts.quantize("fp8", (None, 1))
    with target_.active():
        weights = place(experts, parallel, **options), placed_shared(shared, parallel, **options)
    y = target_.run(fused_moe_gmm, x, weights[0], routing, shared=weights[1], parallel=parallel, **options)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing, shared=shared, **options), FP8)


@pytest.mark.parametrize("tokens", [0, 1])
def test_fewer_tokens_than_devices(tokens):
    x, experts, routing = random_layer(8, "float32", tokens, hidden=8, intermediate=8, num_experts=8)
    y = fused_moe_gmm(x, experts, routing, parallel=spread("dp_attention"))
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")


def test_no_token_is_dropped_when_all_go_to_one_shard():
    experts, parallel = experts_returning(range(16), "float32"), spread("dp_attention", reduce=False)
    parts = fused_moe_gmm(
        unit_rows(64, "float32"), experts, routing_of([[10, 11]] * 64, 0.5), parallel=parallel
    )
    expected = np.zeros((8, 64, 128))
    expected[5, :, 0] = 10.5
    np.testing.assert_allclose(parts, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", each_sharding("dp_ep_tp"))
def test_the_routed_scale_applies_once_and_not_to_the_shared_expert(name):
    parallel = spread(name)
    routing = tpu_moe.route(jnp.zeros((8, 2)), 2, scale=2.5, parallel=parallel)
    experts, shared = experts_returning([1, 1], "float32"), experts_returning([10], "float32")
    y = fused_moe_gmm(unit_rows(8, "float32"), experts, routing, shared=shared, parallel=parallel)
    np.testing.assert_allclose(np.asarray(y)[:, 0], 12.5, rtol=1e-6)


CASE_TARGETS = [Target("xla"), *(pytest.param(simulated(version), marks=slow) for version in ("v1", "v2"))]


@pytest.mark.parametrize("target_", CASE_TARGETS, ids=str)
@pytest.mark.parametrize("is_placed", [True, False])
def test_the_down_bias_is_weighted_and_added_once(is_placed, target_):
    experts = scalar_experts([(0, 0, 0)] * 2, "float32", down_bias=array([[4] * 128, [8] * 128], "float32"))
    parallel, routing = spread("dp_tp"), routing_of([[0, 1]] * 2, [0.25, 0.75])
    experts = place(experts, parallel) if is_placed else experts
    y = target_.run(fused_moe_gmm, unit_rows(2, "float32"), experts, routing, parallel=parallel)
    np.testing.assert_array_equal(y, 7)


@pytest.mark.parametrize("target_", CASE_TARGETS, ids=str)
def test_scale_blocks_that_straddle_tensor_shards(target_):
    scales = np.array([1, 2, 4], np.float32).reshape(1, 3, 1)
    down = tpu_moe.Quantized(np.ones((1, 384, 128), FP8), scales, block_shape=(128, 128))
    experts = tpu_moe.Experts(None, np.ones((1, 128, 384), np.float32), down, activation="relu")
    parallel = tpu_moe.Parallel(make_mesh({"t": 2}), tensor_axis="t")
    arguments = unit_rows(2, "float32"), place(experts, parallel), routing_of([[0]] * 2, 1)
    np.testing.assert_array_equal(target_.run(fused_moe_gmm, *arguments, parallel=parallel), 896)


@pytest.mark.parametrize("interleaved", [False, pytest.param(True, marks=slow)])
def test_one_fused_layout_serves_every_tensor_size(interleaved):
    columns = np.tile([1, 2], 96) if interleaved else np.repeat([1, 2], 96)
    w1, w2 = array(np.broadcast_to(columns, (1, 128, 192)), "float32"), jnp.ones((1, 96, 128))
    experts = tpu_moe.Experts.from_fused(w1, w2, interleaved=interleaved)
    for size in (2, 5):
        parallel = tpu_moe.Parallel(make_mesh({"t": size}), tensor_axis="t")
        y = fused_moe_gmm(unit_rows(1, "float32"), experts, routing_of([[0]], 1), parallel=parallel)
        np.testing.assert_allclose(y, 140.363, rtol=1e-5)


def test_float16_parts_may_exceed_float16():
    experts = experts_returning([60000, -60000 + 32], "float16")
    parallel = tpu_moe.Parallel(make_mesh({"e": 2}), expert_axis="e")
    y = fused_moe_gmm(unit_rows(1, "float16"), experts, routing_of([[0, 1]], 2), parallel=parallel)
    assert np.asarray(y)[0, 0] == 64


@pytest.mark.parametrize(
    ("format", "activation"),
    [("fp8", "silu"), ("int4", "relu2")],
)
@slow
def test_a_ring_that_rounds_each_bfloat16_addition_is_accurate_enough(format, activation):
    """A CPU's collectives add in float32, so this plays the part of one that does not, at its worst.

    A TPU rounds the decoded weights too. The largest part comes first, so every addition rounds it again.
    """
    count = MOST_BFLOAT16_TERMS
    x, experts, _ = random_layer(9, "bfloat16", 32, num_experts=count + 1, activation=activation)
    routing = routing_of([range(count + 1)] * 32, [1.0] + [0.125] * count)
    with tpu_moe.simulate("v7x"):
        experts = experts.quantize(format)
        shared, *parts = (
            fused_moe_gmm(x, experts, routing_of([[expert]] * 32, weight), out_dtype=jnp.float32)
            for expert, weight in enumerate(np.asarray(routing.weights[0]))
        )
    total = shared
    for part in parts:
        total = (total + part.astype(jnp.bfloat16)).astype(jnp.bfloat16)
    error = reference.relative_error(total, reference.fused_moe_gmm(x, experts, routing))
    assert error <= 0.9 * reference.TOLERANCES["bfloat16"]


def test_weights_on_the_input_and_an_expert_offset():
    x, experts, routing = random_layer(10, "float32", hidden=8, intermediate=8, num_experts=8, biases=True)
    routing = dataclasses.replace(routing, on_input=True)
    y = fused_moe_gmm(x, experts, routing, expert_offset=3, parallel=spread("dp_attention_tp"))
    assert_close(y, reference.fused_moe_gmm(x, experts, routing, expert_offset=3), "float32")


@pytest.mark.versions
@pytest.mark.parametrize("target_", CASE_TARGETS, ids=str)
def test_inside_the_callers_own_shard_map(target_):
    x, experts, routing = random_layer(11, "float32", num_experts=8)

    @jax.jit
    @jax.shard_map(mesh=make_mesh({"e": 4}), in_specs=(P(), P("e"), P()), out_specs=P(), check_vma=True)
    def layer(x, experts, routing):
        offset = jax.lax.axis_index("e") * experts.num_experts
        return jax.lax.psum(fused_moe_gmm(x, experts, routing, expert_offset=offset), "e")

    y = target_.run_inside(fused_moe_gmm, lambda: layer(x, experts, routing))
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")


@pytest.mark.versions
@pytest.mark.parametrize("explicit", [False, True])
def test_inside_a_shard_map_over_other_axes(explicit):
    x, experts, _ = random_layer(12, "float32", tokens=16, hidden=8, intermediate=8)
    logits = normal(np.random.default_rng(0), (16, 4), "float32")
    mesh = make_mesh({"stage": 2, "e": 4}, explicit)
    parallel = tpu_moe.Parallel(mesh, token_axis="e", expert_axis="e")

    @jax.jit
    @jax.shard_map(
        mesh=mesh, axis_names={"stage"}, in_specs=(P("stage"), P("stage"), P()), out_specs=P("stage")
    )
    def layer(x, logits, experts):
        return fused_moe_gmm(x, experts, tpu_moe.route(logits, 2), parallel=parallel)

    y = layer(*jax.device_put((x, logits), parallel.sharding("stage")), place(experts, parallel))
    assert_close(y, reference.fused_moe_gmm(x, experts, tpu_moe.route(logits, 2)), "float32")


def test_the_same_bits_on_every_run():
    x, experts, routing, shared = awkward_layer(0, "float32")
    parallel = spread("dp_attention")
    weights = {"experts": place(experts, parallel), "shared": placed_shared(shared, parallel)}
    runs = {
        as_floats(fused_moe_gmm(x, routing=routing, parallel=parallel, **weights)).tobytes() for _ in range(5)
    }
    assert len(runs) == 1


def test_a_mesh_with_auto_and_explicit_axes():
    x, experts, routing = random_layer(13, "float32", tokens=16, hidden=8, intermediate=8)
    mesh = make_mesh({"d": 2, "e": 4}).update(axis_types=(AxisType.Explicit, AxisType.Auto))
    parallel = tpu_moe.Parallel(mesh, token_axis=("d", "e"), expert_axis="e")
    y = fused_moe_gmm(split(parallel, x), place(experts, parallel), routing, parallel=parallel)
    assert y.sharding.is_equivalent_to(parallel.sharding(("d", "e")), 2)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")


@slow
@settings(max_examples=12)
@given(
    name=st.sampled_from(list(SHARDINGS)),
    sizes=st.tuples(st.integers(3, 40), st.integers(1, 20), st.integers(1, 40), st.integers(3, 20)),
    block_shape=st.none() | st.tuples(st.integers(1, 12), st.integers(1, 12)),
    chunk_tokens=st.none() | st.integers(1, 20),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_sizes_blocks_and_chunks(name, sizes, block_shape, chunk_tokens, flags):
    explicit, reduce, is_placed = flags
    x, experts, routing, shared = awkward_layer(14, "float32", *sizes)
    experts = experts if block_shape is None else experts.quantize("int8", block_shape, zero_point=True)
    parallel = spread(name, explicit, chunk_tokens=chunk_tokens, reduce=reduce)
    y = fused_moe_gmm(
        x, place(experts, parallel) if is_placed else experts, routing, shared=shared, parallel=parallel
    )
    expected = reference.fused_moe_gmm(x, experts, routing, shared=shared)
    assert_close(y if reduce else as_floats(y).sum(axis=0), expected, "float32")


def test_tensor_shards_hold_whole_blocks_of_activations():
    x, experts, routing = random_layer(0, "float32", hidden=512, intermediate=640)
    parallel = tpu_moe.Parallel(make_mesh({"e": 2, "t": 2}), token_axis="e", expert_axis="e", tensor_axis="t")
    options = {"activation_dtype": jnp.float8_e4m3fn, "activation_block": 256}
    y = fused_moe_gmm(x, tpu_moe.place(experts, parallel, **options), routing, parallel=parallel, **options)
    assert reference.relative_error(y, fused_moe_gmm(x, experts, routing, **options)) < 1e-3

    placed_for_128 = tpu_moe.place(experts, parallel, activation_dtype=jnp.float8_e4m3fn)
    with pytest.raises(ValueError, match="384 wide, which splits the 256 columns"):
        fused_moe_gmm(x, placed_for_128, routing, parallel=parallel, **options)
    with pytest.raises(ValueError, match="activation_block is None, but tensor_axis splits"):
        fused_moe_gmm(x, experts, routing, parallel=parallel, **options | {"activation_block": None})
