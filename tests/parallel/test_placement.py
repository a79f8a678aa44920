"""Every weight format survives being cut, padded and packed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_moe
from tests.inputs import normal, random_experts, random_layer, routing_of, unit_rows
from tests.parallel.meshes import make_mesh, spread
from tests.targets import Target, assert_close
from tpu_moe import Experts, Quantized, fused_moe_gmm, place, reference
from tpu_moe.parallel import place_from

slow = pytest.mark.slow
SIMULATED = Target("tpu", emulated=True, chip="v6e", version="v2")


def in_act_order(experts, block_shape):
    """Each matrix with its own order of rows for each expert."""
    rng, quantized = np.random.default_rng(0), experts.quantize("int4", block_shape, zero_point=True)

    def shuffled(matrix):
        count, rows, _ = matrix.shape
        groups = np.stack([rng.permutation(rows) // block_shape[0] for _ in range(count)])
        return Quantized(
            matrix.values, matrix.scale, matrix.zero_point, block_shape=block_shape, group_index=groups
        )

    matrices = map(shuffled, (quantized.gate, quantized.up, quantized.down))
    return Experts(
        *matrices, gate_bias=experts.gate_bias, up_bias=experts.up_bias, down_bias=experts.down_bias
    )


def fused(experts):
    w1, bias = np.concatenate([experts.gate, experts.up], -1), np.hstack([experts.gate_bias, experts.up_bias])
    return Experts.from_fused(w1, experts.down, w1_bias=bias, w2_bias=experts.down_bias)


FORMATS = {
    "fp8": lambda e: e.quantize("fp8"),
    "int8_per_channel_zero_point": lambda e: e.quantize("int8", zero_point=True),
    "act_order": lambda e: in_act_order(e, (32, 1)),
    "mxfp4": lambda e: e.quantize("mxfp4"),
    "fp8_per_tensor": lambda e: e.quantize("fp8", (None, None)),
    "int4": lambda e: e.quantize("int4"),
    "int4_zero_point_in_odd_blocks": lambda e: e.quantize("int4", (48, 24), zero_point=True),
    "act_order_in_wide_blocks": lambda e: in_act_order(e, (64, 16)).pack(),
    "nvfp4": lambda e: e.quantize("nvfp4"),
    "fused": fused,
    "ungated": lambda e: Experts(None, e.up, e.down, up_bias=e.up_bias, activation="relu2"),
}


def layer_in(format, dtype="float32"):
    x, experts, routing = random_layer(0, dtype, 8, 128, 200, num_experts=3, biases=True)
    return x, FORMATS[format](experts), routing


@pytest.mark.parametrize("format", [pytest.param(f, marks=[slow] * (i >= 1)) for i, f in enumerate(FORMATS)])
def test_placed_formats(format):
    x, experts, routing = layer_in(format)
    parallel = tpu_moe.Parallel(make_mesh({"e": 2, "t": 3}), expert_axis="e", tensor_axis="t")
    placed = place(experts, parallel)
    assert "weight_copy" not in tpu_moe.explain(x, placed, routing, parallel=parallel)
    y = fused_moe_gmm(x, placed, routing, parallel=parallel)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")


@slow
@pytest.mark.parametrize("format", ["fp8", "act_order", "mxfp4"])
def test_formats_packed_for_a_tpu(format):
    x, experts, routing = layer_in(format, "bfloat16")
    parallel = tpu_moe.Parallel(make_mesh({"e": 2, "t": 2}), expert_axis="e", tensor_axis="t")
    with SIMULATED.active():
        placed = place(experts.pack(), parallel)
        assert "weight_copy" not in tpu_moe.explain(x, placed, routing, parallel=parallel)
    y = SIMULATED.run(fused_moe_gmm, x, placed, routing, parallel=parallel)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "bfloat16")


@slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the Hopper kernels need JAX 0.11.2")
@pytest.mark.parametrize("format", ["fp8", "act_order"])
def test_shards_packed_for_hopper_hold_the_same_weights(format):
    x, experts, routing = layer_in(format, "bfloat16")
    parallel = tpu_moe.Parallel(make_mesh({"e": 2, "t": 2}), expert_axis="e", tensor_axis="t")
    with Target("hopper", emulated=True).active():
        placed = place(experts.pack(), parallel)
    assert placed.shards.parts["down"].layout.name == "hopper"
    y = fused_moe_gmm(x, placed, routing, parallel=parallel)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "bfloat16")


@slow
def test_weights_that_nobody_placed_are_cut_in_the_call_and_explain_says_so():
    x, experts, routing = layer_in("act_order")
    parallel = spread("dp_ep_tp")
    assert "tpu_moe.place" in tpu_moe.explain(x, experts, routing, parallel=parallel)
    y = fused_moe_gmm(x, experts, routing, parallel=parallel)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")


@pytest.mark.parametrize(
    "format", ["fp8", *(pytest.param(f, marks=slow) for f in ("int8_per_channel_zero_point", "nvfp4"))]
)
def test_weights_that_the_mesh_divides_are_read_in_place(format):
    x, experts, routing = random_layer(1, "float32", 8, 128, 256, biases=True)
    experts, parallel = FORMATS[format](experts), spread("dp_ep_tp")
    assert "weight_copy" not in tpu_moe.explain(x, experts, routing, parallel=parallel)
    y = fused_moe_gmm(x, experts, routing, parallel=parallel)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")


@pytest.mark.versions
@pytest.mark.parametrize("explicit", [True, pytest.param(False, marks=slow)])
def test_weights_on_a_mesh_or_abstract_are_placed_alike(explicit):
    experts = random_experts(np.random.default_rng(2), 6, 8, 9, "float32", biases=True)
    parallel = spread("dp_ep_tp", explicit)
    on_mesh = jax.device_put(experts, parallel.sharding("d"))
    with jax.set_mesh(parallel.mesh):
        expected = place(experts, parallel)
    abstract = place(jax.eval_shape(lambda: experts), parallel)

    def compare(wanted, actual, described):
        np.testing.assert_array_equal(actual, wanted)
        assert (described.shape, described.dtype) == (wanted.shape, wanted.dtype)
        assert all(a.sharding.is_equivalent_to(wanted.sharding, wanted.ndim) for a in (actual, described))

    jax.tree.map(compare, expected, place(on_mesh, parallel), abstract)
    assert {shard.data.shape for shard in expected.shards.down.addressable_shards} == {(3, 5, 8)}


def test_a_stack_of_layers():
    x, first, routing = random_layer(3, "float32", hidden=8, intermediate=9, num_experts=3)
    second = random_experts(np.random.default_rng(4), 3, 8, 9, "float32")
    parallel = spread("dp_ep_tp")
    stack = place(jax.tree.map(lambda *a: np.stack(a), first, second), parallel)
    run = jax.jit(lambda stack, index: fused_moe_gmm(x, stack.layer(index), routing, parallel=parallel))
    for index, experts in enumerate((first, second)):
        assert_close(run(stack, index), reference.fused_moe_gmm(x, experts, routing), "float32")


def test_padding_never_meets_an_activation_that_is_not_finite_at_zero():
    ones = np.ones((1, 128, 3), np.float32)
    experts = Experts(6 * ones, 2 * ones, ones.swapaxes(1, 2), activation=jnp.divide)
    parallel = tpu_moe.Parallel(make_mesh({"t": 2}), tensor_axis="t")
    y = fused_moe_gmm(
        unit_rows(1, "float32"), place(experts, parallel), routing_of([[0]], 1), parallel=parallel
    )
    np.testing.assert_array_equal(y, 9)


def test_a_reader_is_asked_for_each_shard_once():
    x, experts, routing = random_layer(5, "float32", hidden=32, intermediate=40, num_experts=3)
    experts, asked = experts.quantize("int8", (16, 1)), []

    def read(ids, columns):
        asked.append((ids.start, ids.stop, columns.start, columns.stop))
        gate, up = (
            Quantized(np.asarray(m.values)[ids, :, columns], np.asarray(m.scale)[ids, :, columns])
            for m in (experts.gate, experts.up)
        )
        scale = np.asarray(experts.down.scale)[ids, columns.start // 16 : -(-columns.stop // 16)]
        return Experts(
            gate, up, Quantized(np.asarray(experts.down.values)[ids, columns], scale, block_shape=(16, 1))
        )

    parallel = spread("dp_ep_tp")
    placed = place_from(read, parallel, num_experts=3, intermediate_size=40, column_block=16)
    assert asked == [(0, 2, 0, 32), (0, 2, 32, 40), (2, 3, 0, 32), (2, 3, 32, 40)]
    y = fused_moe_gmm(x, placed, routing, parallel=parallel)
    assert_close(y, reference.fused_moe_gmm(x, experts, routing), "float32")


def test_a_zero_point_that_cannot_be_padded_is_refused():
    down = Quantized(np.ones((1, 3, 8), jnp.uint4), np.ones(1, np.float32), 16)
    experts = Experts(None, np.ones((1, 8, 3), np.float32), down)
    with pytest.raises(ValueError, match="zero_point lies outside"):
        place(experts, tpu_moe.Parallel(make_mesh({"t": 2}), tensor_axis="t"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert_axis": "model"}, r"expert_axis is 'model'; pass one of the mesh's axes \('d', 'e'\)"),
        ({"token_axis": ("d", "d")}, "token_axis is .* distinct"),
        ({"expert_axis": "e", "tensor_axis": ("d", "e")}, "its own mesh axes"),
        ({"chunk_tokens": 0}, "chunk_tokens is 0; pass 1 or more"),
        ({"gather_dtype": jnp.int8}, "gather_dtype is int8; use float8_e4m3fn"),
        ({"reduce": "no"}, "reduce is 'no'"),
    ],
)
def test_a_wrong_parallel(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tpu_moe.Parallel(make_mesh({"d": 2, "e": 4}), **options)


def test_weights_placed_for_another_call():
    x, experts, routing = jax.eval_shape(lambda: random_layer(6, "float32"))
    parallel = spread("ep_tp")
    placed = place(experts, parallel)
    for options, message in [
        ({}, "experts is placed on a mesh, but parallel is None"),
        ({"parallel": parallel.mesh}, "parallel is a Mesh; pass tpu_moe.Parallel"),
        ({"parallel": spread("dp_tp")}, "4 expert by 2 tensor shards, but parallel needs 1 by 4"),
        ({"parallel": parallel, "shared": placed}, r"place\(shared, parallel, shared=True\)"),
        (
            {"parallel": parallel, "activation_dtype": jnp.float8_e4m3fn},
            "pass activation_dtype and activation_block to tpu_moe.place",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tpu_moe.explain(x, placed, routing, **options)


def test_parallel_inside_a_shard_map_over_the_same_axis():
    x, experts, routing = random_layer(7, "float32")
    parallel = spread("ep")
    call = jax.shard_map(
        lambda: fused_moe_gmm(x, experts, routing, parallel=parallel),
        mesh=parallel.mesh,
        in_specs=(),
        out_specs=jax.P(),
    )
    with pytest.raises(ValueError, match="pass expert_offset"):
        jax.eval_shape(call)


def test_a_reader_that_returns_the_wrong_piece():
    whole = Experts(None, *(normal(np.random.default_rng(8), (8, 4, 4), "float32"),) * 2)
    with pytest.raises(ValueError, match="gave 8 experts of 4 columns; return exactly"):
        place_from(lambda *_: whole, spread("ep"), num_experts=8, intermediate_size=4, column_block=1)
