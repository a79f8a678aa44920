"""What kernels compute in the simulator, against XLA or a plain definition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from tpu_moe_kernels.simulator import Instructions, simulate, simulation

ANY_SHAPES = {"needs_layout_passes": True}  # without them, the default of JAX 0.10.1, a load is one vector

RNG = np.random.default_rng(0)
EDGES = np.int32([0, 1, -1, 7, -7, 31, 32, 2**31 - 1, -(2**31)])
A, B = RNG.choice(EDGES, (2, 16, 16))
MASK = np.int32([0, 0, 1, 0, 1, 1, 0, 0, 1, 0, 0, 1, 1, 1, 0, 0])
VECTOR = np.int32([5, -3, 2, 9, 2, 7, 1, 1, 4, 8, 0, 2, 7, -6, 3, 3])


def integer_operations(a, b):
    binary = (
        lax.add,
        lax.sub,
        lax.mul,
        lax.div,
        lax.rem,
        lax.max,
        lax.min,
        lax.bitwise_xor,
        jnp.floor_divide,
    )
    shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    others = [jnp.sign(a), -a, ~a, jnp.where((a < b) & ~(a >= 7) | (a == b), a, b), (a != 0).astype(a.dtype)]
    return [operation(a, b) for operation in (*binary, *shifts)] + others


@pytest.mark.parametrize("form", ["scalars in turn", "scalars at once", "vectors"])
def test_integer_arithmetic_wraps_and_rounds_as_xla_does(in_vmem, form):
    expected = np.stack(integer_operations(A, B), 1)

    def compute(a, b, out):
        @(pl.loop if form == "scalars in turn" else plsc.parallel_loop)(0, 16)
        def _(row):
            operands = (a[row], b[row]) if form == "vectors" else (a[row][3], b[row][3])
            for i, result in enumerate(integer_operations(*operands)):
                out[row, i] = jnp.broadcast_to(result, (16,))

    result, _ = in_vmem(compute, [A, B], expected)
    np.testing.assert_array_equal(result[..., 3], expected[..., 3])
    assert form != "vectors" or (result == expected).all()


LIKE_XLA = {
    "broadcast": lambda x: (x[:, None] * x[None, :])[3],
    "casts": lambda x: (x * 1e9).astype(jnp.int32).astype(jnp.float32) + x.astype(jnp.bfloat16),
    "concatenate": lambda x: jnp.concatenate([jnp.arange(4.0), *jnp.split(x, 4)[:3]]),
    "cumsum": lambda x: jnp.cumsum(jnp.floor(x)) + lax.cummax(x, reverse=True),
    "halves": lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int16)[:, ::-1], jnp.int32),
    "math": lambda x: jnp.exp(x) + jnp.tanh(x) + lax.rsqrt(jnp.abs(x)) + jnp.clip(x, 0, 1) ** 3,
    "reductions": lambda x: x * jnp.max(x) + jnp.min(x) + jnp.sum(jnp.floor(x)) + jnp.any(x > 2),
    "sort": lambda x: lax.sort(x),
    "take": lambda x: jnp.take_along_axis(x, (jnp.arange(16) * 5) % 16, 0, mode="promise_in_bounds"),
    "transpose": lambda x: jnp.stack([x[:8], x[8:]]).T.reshape(16),
}


@pytest.mark.versions
@pytest.mark.parametrize("loop", [pl.loop, plsc.parallel_loop])
@pytest.mark.parametrize("name", LIKE_XLA)
def test_vector_operations_agree_with_xla(in_vmem, name, loop, monkeypatch):
    # Which of these lower differs between JAX's releases, and the simulator's arithmetic serves them all.
    monkeypatch.setattr(simulation, "check_lowering", lambda *_: None)
    x = np.random.default_rng(1).normal(0, 2, (4, 16)).astype(np.float32)
    expected = np.asarray(jax.jit(jax.vmap(LIKE_XLA[name]))(x))

    def compute(x, out):
        @loop(0, 4)
        def _(row):
            out[row] = LIKE_XLA[name](x[row])

    np.testing.assert_allclose(in_vmem(compute, [x], expected)[0], expected, rtol=2e-6, atol=1e-6)


def unpacked_sum(x, mask):
    low, high = plsc.unpack(plsc.pack(x, 2 * x, format=(f := plsc.PackFormat.INTERLEAVED)), format=f)
    return 10 * low + high


LANE_OPERATIONS = {
    "cumsum": (lambda x, mask: plsc.cumsum(x, mask=mask), np.cumsum(VECTOR * MASK)),
    "cummax": (lambda x, mask: plsc.cummax(x, mask=mask), [5, -3, 2, 2, 2] + [7] * 11),
    "population": (lambda x, mask: plsc.all_reduce_population_count(mask), [7] * 16),
    "first set": (lambda x, mask: plsc.all_reduce_ffs(mask), [2] * 16),
    "duplicates": (lambda x, mask: plsc.scan_count(x)[0], [1, 1, 1, 1, 2, 1, 1, 2, 1, 1, 1, 3, 2, 1, 1, 2]),
    "sort": (
        lambda x, mask: plsc.sort_key_val(x, jnp.arange(16), mask=mask, descending=True)[1],
        [5, 12, 8, 2, 4, 11, 13, 0, 1, 3, 6, 7, 9, 10, 14, 15],
    ),
    "pack": (unpacked_sum, 12 * VECTOR),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", LANE_OPERATIONS)
def test_lane_operations(in_vmem, name):
    operation, expected = LANE_OPERATIONS[name]

    def compute(x, mask, out):
        out[...] = operation(x[...], mask[...] != 0)

    result, _ = in_vmem(compute, [VECTOR, MASK], VECTOR, needs_layout_passes=False)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.versions
def test_masked_loads_and_stores(in_vmem):
    def compute(x, mask_ref, out):
        mask, backwards = mask_ref[...] != 0, 15 - jnp.arange(16)
        for row in range(5):
            out[row] = jnp.zeros(16, out.dtype)
        plsc.store_compressed(out.at[0], x[...], mask=mask)
        out[1] = jnp.where(mask, plsc.load_expanded(x.at[...], mask=mask), 0)
        out[2] = plsc.load_gather(x, [backwards])
        for _ in range(2):  # lanes off the mask may point anywhere
            plsc.addupdate_scatter(out, [jnp.where(mask, 3, 99), backwards], x[...], mask=mask)
            plsc.addupdate(out.at[4], x[...])

    expected = np.stack([0 * VECTOR, 0 * VECTOR, VECTOR[::-1], (2 * VECTOR * MASK)[::-1], 2 * VECTOR])
    expected[0, :7], expected[1, MASK != 0] = VECTOR[MASK != 0], VECTOR[:7]
    result, _ = in_vmem(compute, [VECTOR, MASK], expected, needs_layout_passes=False)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.versions
@pytest.mark.parametrize(("dtype", "width"), [(jnp.uint16, 16), (jnp.uint8, 8), (jnp.uint4, 4)])
def test_a_bitcast_reference_packs_rows_from_the_low_bits(in_vmem, dtype, width):
    x = np.random.default_rng(2).integers(0, 1 << width, (16, 128), np.uint32)
    words = sum(x[i :: 32 // width] << i * width for i in range(32 // width))

    def widen(x, out):
        out[...] = x.bitcast(jnp.uint32)[...]

    def narrow(words, out):
        @plsc.parallel_loop(0, 128, 32)
        def _(column):
            out[:, pl.ds(column, 32)] = words.bitcast(dtype)[:, pl.ds(column, 32)]

    run = functools.partial(in_vmem, **ANY_SHAPES)
    np.testing.assert_array_equal(run(widen, [x.astype(dtype)], words)[0], words)
    np.testing.assert_array_equal(run(narrow, [words], x.astype(dtype))[0], x.astype(dtype))


def test_iterations_at_once_give_the_same_bits_and_counts_as_in_turn(in_vmem):
    x = np.random.default_rng(3).normal(size=(3, 6, 64)).astype(np.float32)

    def compute_with(loop):
        def compute(x, out):
            core = lax.axis_index("core")

            @loop(0, 6)
            def _(row):
                @loop(0, 64, step=16)
                def _(start):
                    columns = pl.ds(start, 16)

                    def add(k, carry):
                        total, scale = carry
                        return total + scale * x.at[k].at[row][columns], scale + start

                    total, _ = lax.fori_loop(0, core + 3, add, (jnp.zeros(16), 1))
                    out[5 - row, columns] = lax.cond(core == 0, jnp.abs, lax.neg, total)

        return compute

    def in_turn(lower, upper, step=1):  # a carry keeps the iterations apart
        loop = plsc.parallel_loop(lower, upper, step, carry=jnp.int32(0))
        return lambda body: loop(lambda i, carry: body(i) or carry)

    (fast, fast_run), (slow, slow_run) = (
        in_vmem(compute_with(f), [x], x[0]) for f in (plsc.parallel_loop, in_turn)
    )
    scales = 1 + np.arange(3)[:, None, None] * (np.arange(64) // 16 * 16)
    np.testing.assert_allclose(fast, np.abs((x * scales).sum(0))[::-1], atol=1e-4)
    np.testing.assert_array_equal(fast, slow)
    assert fast_run == slow_run


def test_iterations_may_branch_apart(in_vmem):
    def compute(x, out):
        @plsc.parallel_loop(0, 16)
        def _(row):
            out[row] = lax.cond(x[row][0] > 0, lambda: x[row], lambda: jnp.full(16, row))

    expected = np.where(A[:, :1] > 0, A, np.arange(16)[:, None])
    np.testing.assert_array_equal(in_vmem(compute, [A], A)[0], expected)


def test_instructions_are_counted_for_each_subcore(kernel):
    def body(out, vmem):
        @plsc.parallel_loop(0, lax.axis_index("subcore"))
        def _(row):
            vmem[row] = vmem[row] * 2  # a load, a multiply and a store, each of 8 registers

        pltpu.sync_copy(vmem.at[0], out.at[lax.axis_index("subcore")])

    with simulate("v7x") as run:
        kernel(body, (3, 128), scratch=[pltpu.VMEM((2, 128), jnp.int32)], subcores=3)()
    assert run.kernels[0].subcores == tuple(Instructions(24 * rows, rows + 1, 1) for rows in range(3))
    assert run.kernels[0].instructions == Instructions(72, 6, 3)


@pytest.mark.parametrize(("waits_at_once", "expected"), [(True, 1), (False, 3)])
def test_gathers_in_flight_are_counted(kernel, waits_at_once, expected):
    def body(x, out, rows, semaphores):
        copies = [pltpu.make_async_copy(x.at[jnp.arange(16)], rows.at[i], semaphores.at[i]) for i in range(3)]
        for together in [[copy] for copy in copies] if waits_at_once else [copies]:
            for copy in together:
                copy.start()
            for copy in together:
                copy.wait()

    scratch = [pltpu.VMEM((3, 16, 128), jnp.float32), pltpu.SemaphoreType.DMA((3,))]
    with simulate("v7x") as run:
        kernel(body, scratch=scratch)(jnp.zeros((16, 128)))
    assert run.kernels[0].gathers_in_flight == expected


@pytest.mark.versions
def test_subcores_cooperate_through_barriers(kernel):
    def body(x, out, row, total, tickets):
        me = lax.axis_index("subcore")

        @pl.when(me == 0)
        def _():
            tickets[0] = 0
            row[...] = jnp.zeros_like(row)
            pltpu.sync_copy(row, total)

        plsc.subcore_barrier()
        pltpu.sync_copy(x.at[plsc.fetch_and_add(tickets.at[0], 1, subcore_id=0)], row)
        pltpu.sync_copy(row, total.at[jnp.arange(16)], add=True)
        plsc.subcore_barrier()
        pltpu.sync_copy(total, out.at[me])

    scratch = [space((16,), jnp.int32) for space in (pltpu.VMEM, pltpu.VMEM_SHARED, pltpu.SMEM)]
    with simulate("v7x"):
        out = kernel(body, (4, 16), scratch=scratch, subcores=4, tiled=False)(A)
    np.testing.assert_array_equal(out, np.tile(A[:4].sum(0, np.int32), (4, 1)))


@pytest.mark.versions
def test_a_pipelines_last_block_may_be_partial(kernel):
    def body(x, out):
        def step(source, target):
            target[...] = source[...] + pl.program_id(0)

        blocks = pl.BlockSpec((16, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(step, grid=(2,), in_specs=[blocks], out_specs=[blocks])(x, out)

    x = np.arange(19 * 128, dtype=np.int32).reshape(19, 128)
    with simulate("v7x"):
        np.testing.assert_array_equal(
            kernel(body, x.shape, **ANY_SHAPES)(x), x + np.arange(19)[:, None] // 16
        )
