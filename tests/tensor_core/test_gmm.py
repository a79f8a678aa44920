"""What is particular to the TensorCore matmul: its schedule, tiles, packed rows and decoders."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tpu_moe import Quantized
from tpu_moe.weights import stored
from tpu_moe_kernels.interface.operands import Epilogue, ScaledRows
from tpu_moe_kernels.interface.weight import Weight
from tpu_moe_kernels.simulator import lower_for_chip, simulate
from tpu_moe_kernels.tpu import TpuBackend
from tpu_moe_kernels.tpu.tensor_core.chip import chip_info
from tpu_moe_kernels.tpu.tensor_core.gmm import gmm
from tpu_moe_kernels.tpu.tensor_core.gmm_plan import plan_gmm
from tpu_moe_kernels.tpu.tensor_core.tiles import Tiles
from tpu_moe_kernels.tpu.tensor_core.visits import plan_visits

FP8 = jnp.float8_e4m3fn
V5P, V6E, V7X = "TPU v5p", "TPU v6e", "TPU7x"
TOLERANCE = {jnp.float32: 1e-6, jnp.bfloat16: 3e-3}

# values, scales, block shape (None is a whole axis), zero points
FORMATS = {
    "fp8_tensor": (FP8, jnp.float32, (None, None), None),
    "fp8_block": (FP8, jnp.float32, (128, 128), None),
    "int8_channel": (jnp.int8, jnp.bfloat16, (None, 1), None),
    "uint8_zero": (jnp.uint8, jnp.float32, (256, 1), jnp.uint8),
    "int4_group": (jnp.int4, jnp.float16, (32, 1), None),
    "uint4_zero": (jnp.uint4, jnp.float32, (64, 1), jnp.uint4),
    "mxfp4": (jnp.float4_e2m1fn, jnp.float8_e8m0fnu, (32, 1), None),
    "nvfp4": (jnp.float4_e2m1fn, FP8, (16, 1), None),
    "odd_blocks": (jnp.int8, jnp.float32, (12, 48), None),
}


def gated(gate, up):
    return gate * up


def make_weight(rng, name, experts, depth, columns):
    """A weight of a format or a float type, and its float64 matrices."""
    shape = (experts, depth, columns)
    fields = {"depth": depth, "width": columns, "bias": jnp.asarray(rng.normal(size=(experts, columns)))}
    if name not in FORMATS:
        values = rng.normal(size=shape).astype(name)
        return Weight(values=jnp.asarray(values), **fields), values.astype(np.float64)
    dtype, scale_dtype, (rows, across), zero_dtype = FORMATS[name]
    rows, across = rows or depth, across or columns

    def draw(dtype, shape):
        if jnp.issubdtype(dtype, jnp.integer):
            return rng.integers(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max + 1, shape).astype(dtype)
        return rng.uniform(-6, 6, shape).astype(dtype)

    def expand(blocks):
        return blocks.astype(np.float64).repeat(rows, 1).repeat(across, 2)[:, :depth, :columns]

    values = draw(dtype, shape)
    scale = rng.uniform(0.2, 2, (experts, -(-depth // rows), -(-columns // across))).astype(scale_dtype)
    zero = None if zero_dtype is None else draw(zero_dtype, scale.shape)
    global_scale = rng.uniform(0.5, 1, experts).astype(np.float32)
    matrices = (values.astype(np.float64) - (0 if zero is None else expand(zero))) * expand(scale)
    matrix = Quantized(values, scale, zero, global_scale=global_scale, block_shape=(rows, across))
    weight = matrix.as_weight().replace(**fields)
    return jax.tree.map(jnp.asarray, weight), matrices * global_scale[:, None, None]


def expected(lhs, weight, matrices, sizes, first_row=0):
    """The rows that belong to a group."""
    experts = np.repeat(np.arange(len(sizes)), sizes) + int(weight.first_expert or 0)
    rows = np.asarray(lhs, np.float64)[first_row : first_row + len(experts)]
    out = np.stack([row @ matrices[e] for row, e in zip(rows, experts, strict=True)])
    out += np.asarray(weight.bias)[experts]
    return out[:, weight.first_column : weight.first_column + weight.width]


def readable(weight, kind):
    """A view of a plain weight, as the layer would hand it to the kernel."""
    whole = weight.replace(first_column=0, width=weight.values.shape[-1], first_expert=None, bias=None)
    first, backend = weight.first_column, TpuBackend(device_kind=kind)
    parts = [range(first, first + weight.width)] * 2
    view = stored.readable(backend, stored.unpack(whole), weight.bias, None, jnp.float32, parts)[0]
    return view.replace(first_expert=weight.first_expert)


def run(
    lhs,
    weights,
    sizes,
    first_row=None,
    row_scale=None,
    *,
    kind=V7X,
    tiles=None,
    detect_races=False,
    **options,
):
    chip, weights = chip_info(kind), tuple(readable(weight, kind) for weight in weights)
    values = lhs.values if isinstance(lhs, ScaledRows) else lhs
    epilogue = Epilogue(**{"out_dtype": jnp.float32, "row_scale": row_scale, **options})
    plan = plan_gmm(len(sizes), weights, epilogue, chip=chip, rows=len(values), lhs_dtype=values.dtype)
    plan = replace(plan, tiles=tiles or plan.tiles)
    interpreter = pltpu.InterpretParams(num_cores_or_threads=chip.num_cores, detect_races=detect_races)
    with pltpu.force_tpu_interpret_mode(interpreter):
        return jax.tree.map(
            np.asarray, gmm(lhs, weights, jnp.int32(sizes), epilogue, first_row, plan=plan).out
        )


def worst_row_error(actual, wanted):
    return np.max(np.linalg.norm(actual.astype(np.float64) - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


def test_visits_are_exactly_the_pairs_of_group_and_tile_that_share_rows():
    rng = np.random.default_rng(0)
    plan = jax.jit(lambda sizes, first: plan_visits(sizes, first, jnp.int32([0]), 300, 32))
    for _ in range(200):
        first = int(rng.integers(0, 100))
        sizes = rng.multinomial(rng.integers(1, 301 - first), rng.dirichlet([0.3] * 9))
        visits, count = jax.tree.map(np.asarray, plan(jnp.int32(sizes), first))
        groups = np.repeat(np.arange(9), sizes)
        pairs = sorted({(group, (first + row) // 32) for row, group in enumerate(groups)})
        assert list(zip(visits.group[:count], visits.tile[:count], strict=True)) == pairs


def test_sizes_and_experts_past_the_arrays_stay_in_bounds():
    rng = np.random.default_rng(0)
    weight, matrices = make_weight(rng, jnp.float32, 3, 24, 24)
    lhs = jnp.asarray(rng.normal(size=(40, 24)))
    out = run(lhs, (replace(weight, first_expert=jnp.int32(9)),), [30, 500])
    assert worst_row_error(out, expected(lhs, replace(weight, first_expert=1), matrices, [30, 10])) < 1e-6


@pytest.mark.versions
@pytest.mark.parametrize(("kind", "tile_depth"), [(V5P, 600), (V7X, 512)])
def test_groups_across_tiles_passes_and_parts_of_the_depth(kind, tile_depth):
    rng = np.random.default_rng(1)
    sizes, first_row = [3, 0, 150, 1, 97, 0, 20], 37
    fused, matrices = make_weight(rng, jnp.float32, 40, 600, 416)
    gate = replace(fused, width=160, first_expert=jnp.int32(28))
    up = replace(gate, first_column=256)
    lhs, row_scale = rng.normal(size=(330, 600)), rng.uniform(0.5, 2, 330)
    lhs[:first_row] = lhs[first_row + sum(sizes) :] = np.nan
    out = run(
        jnp.asarray(lhs),
        (gate, up),
        sizes,
        jnp.int32(first_row),
        jnp.asarray(row_scale),
        kind=kind,
        tiles=Tiles(128, tile_depth, 128, (32, 96)),
        activation=gated,
    )
    wanted = gated(*(expected(lhs * row_scale[:, None], w, matrices, sizes, first_row) for w in (gate, up)))
    assert worst_row_error(out[first_row : first_row + sum(sizes)], wanted) < 2e-6


@pytest.mark.parametrize(
    ("name", "kind", "dtype"),
    [
        *(
            pytest.param(name, V7X, jnp.float32, marks=[pytest.mark.slow] * (i > 1))
            for i, name in enumerate(FORMATS)
        ),
        pytest.param("mxfp4", V6E, jnp.float32, marks=pytest.mark.versions),
        pytest.param("fp8_block", V5P, jnp.bfloat16, marks=pytest.mark.versions),
        ("uint4_zero", V6E, jnp.bfloat16),
    ],
)
def test_formats_in_a_view_that_no_block_divides(name, kind, dtype):
    rng = np.random.default_rng(2)
    weight, matrices = make_weight(rng, name, 3, 552, 424)
    weight = replace(weight, first_column=256, width=168, first_expert=jnp.int32(1))
    lhs = jnp.asarray(rng.normal(size=(9, 552)), dtype)
    out = run(lhs, (weight,), [4, 5], kind=kind)
    assert worst_row_error(out, expected(lhs, weight, matrices, [4, 5])) < TOLERANCE[dtype]


@pytest.mark.parametrize(("name", "kind", "tile_depth"), [("fp8_block", V7X, 1024), ("fp8_block", V6E, 1200)])
def test_fp8_rows_in_and_out(name, kind, tile_depth):
    rng = np.random.default_rng(3)
    weight, matrices = make_weight(rng, name, 2, 1200, 296)
    weight = replace(weight, width=280)
    values, scale = rng.normal(size=(40, 1200)).astype(FP8), np.float32(rng.uniform(0.5, 2, (40, 10)))
    lhs = values.astype(np.float64) * scale.repeat(128, 1)[:, :1200]
    rows = ScaledRows(jnp.asarray(values), jnp.asarray(scale))
    out = run(rows, (weight,), [7, 33], kind=kind, out_dtype=FP8, tiles=Tiles(64, tile_depth, 256, (64,)))

    wanted = expected(lhs, weight, matrices, [7, 33])
    scale = np.abs(np.pad(wanted, ((0, 0), (0, 104)))).reshape(40, 3, 128).max(axis=2) / 448
    np.testing.assert_allclose(out.scale, scale, rtol=1e-5)
    assert np.mean(out.values == (wanted / scale.repeat(128, 1)[:, :280]).astype(FP8)) > 0.999


@pytest.mark.parametrize("name", ["fp8_block", "int8_channel", "uint4_zero", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("kind", [V5P, V7X])
def test_pack_converts_once_and_unpack_undoes_it(name, kind):
    weight, _ = make_weight(np.random.default_rng(4), name, 2, 256, 256)
    matrix, backend = Quantized.from_weight(weight), TpuBackend(device_kind=kind)
    [packed] = stored.pack(backend, matrix, [range(256)])
    assert stored.pack(backend, packed, [range(256)])[0] is packed
    assert (packed is matrix) == (name != "mxfp4" and (name, kind) != ("nvfp4", V5P))
    as_bytes = jax.tree.map(
        lambda a: (a.dtype.name, np.asarray(a).tobytes()), (stored.unpack(packed), matrix)
    )
    assert jax.tree.flatten(as_bytes[0]) == jax.tree.flatten(as_bytes[1])


def test_a_view_that_starts_inside_a_register_and_a_scale_block():
    rng = np.random.default_rng(5)
    weight, matrices = make_weight(rng, "fp8_block", 2, 160, 192)
    weight = replace(weight, first_column=96, width=96)
    lhs = jnp.asarray(rng.normal(size=(3, 160)))
    assert worst_row_error(run(lhs, (weight,), [1, 2]), expected(lhs, weight, matrices, [1, 2])) < 1e-6


def test_only_the_chosen_layer_of_a_stack_is_converted_on_a_call():
    rng = np.random.default_rng(6)
    weight, matrices = make_weight(rng, "int4_group", 6, 64, 192)
    weight = replace(weight, first_column=96, width=96, first_expert=jnp.int32(4))
    lhs, sizes = jnp.asarray(rng.normal(size=(3, 64))), jnp.int32([1, 2])

    def multiply(weight):
        backend = TpuBackend(device_kind=V7X)
        stack = jax.tree.map(
            lambda a: a.reshape(3, 2, *a.shape[1:]), (Quantized.from_weight(weight), weight.bias)
        )
        _, up = stored.readable(backend, *stack, jnp.int32(2), jnp.float32, [range(96), range(96, 192)])
        return backend.gmm(lhs, (up,), sizes, Epilogue(jnp.float32)).out

    with simulate("v7x"):
        out = np.asarray(jax.jit(multiply)(weight))
    assert worst_row_error(out, expected(lhs, weight, matrices, [1, 2])) < 1e-6
    program = lower_for_chip(multiply, weight, chip="v7x").as_text()
    assert "tensor<2x64x96xi4>" in program
    assert "tensor<6x64x96xi4>" not in program


@pytest.mark.versions
def test_devices_with_their_own_weights_and_the_same_rows_under_check_vma():
    rng = np.random.default_rng(7)
    weight, matrices = make_weight(rng, "fp8_block", 4, 128, 128)
    lhs, sizes = jnp.asarray(rng.normal(size=(3, 128))), jnp.int32([1, 2])

    def shard(weight):
        return TpuBackend(device_kind=V7X).gmm(lhs, (weight,), sizes, Epilogue(jnp.float32)).out

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("expert",))
    sharded = jax.shard_map(shard, mesh=mesh, in_specs=jax.P("expert"), out_specs=jax.P("expert"))
    with simulate("v7x"):
        out = np.asarray(jax.jit(sharded)(weight))
    wanted = [expected(lhs, replace(weight, first_expert=first), matrices, [1, 2]) for first in (0, 2)]
    assert worst_row_error(out, np.concatenate(wanted)) < 1e-6


@pytest.mark.parametrize(
    "sizes", [[5, 0, 70, 3, 0, 30], [0, 0, 0, 9, 0, 0], [0] * 6], ids=["many", "one", "none"]
)
def test_a_ring_of_three_weight_buffers_has_no_race(sizes, capsys):
    rng = np.random.default_rng(0)
    whole, matrices = make_weight(rng, "int8_channel", 8, 128, 512)
    views = [replace(whole, first_column=first, width=256, first_expert=jnp.int32(1)) for first in (0, 256)]
    lhs, tiles = jnp.asarray(rng.normal(size=(128, 128))), Tiles(32, 128, 128, (32,), weight_buffers=3)
    out = run(lhs, views, sizes, tiles=tiles, activation=jnp.subtract, detect_races=True)
    assert not re.search("RACE|non-zero", capsys.readouterr().out)
    if rows := sum(sizes):
        gate, up = (expected(lhs, view, matrices, sizes) for view in views)
        assert worst_row_error(out[:rows], gate - up) < 1e-5
