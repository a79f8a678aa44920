"""Each fault that a running kernel can commit, planted."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from tpu_moe_kernels.simulator import KernelFault, UnsupportedKernelError, arithmetic, simulate

X = np.arange(16 * 256, dtype=np.int32).reshape(16, 256)
SCRATCH = [pltpu.VMEM(X.shape, jnp.int32), pltpu.VMEM((16,), jnp.int32), pltpu.SemaphoreType.DMA((2,))]
LANES = pl.ds(0, 16)
FAULTS = {}


def planted(cause, **mesh):
    return lambda body: FAULTS.setdefault(body.__name__, (body, cause, mesh))


def dynamic(number):
    """`number`, in a form that cannot be known while tracing."""
    return lax.axis_index("core") + number


def lanes():
    return jnp.arange(16, dtype=jnp.int32)


@planted("read before wait: scratch 0")
def load_before_wait(x, out, rows, ids, sems):
    copy = pltpu.async_copy(x, rows, sems.at[0])
    ids[...] = rows[3, LANES]
    copy.wait()


@planted("read before wait: scratch 0")
def copy_on_before_wait(x, out, rows, ids, sems):
    copy = pltpu.async_copy(x, rows, sems.at[0])
    pltpu.sync_copy(rows, out)
    copy.wait()


@planted("read before wait: scratch 0")
def trust_the_first_of_two_dmas_to_finish_first(x, out, rows, ids, sems):
    first, second = (pltpu.async_copy(x.at[i], rows.at[i], sems.at[0]) for i in range(2))
    first.wait()
    ids[...] = rows[0, LANES]
    second.wait()


@planted("write before wait: scratch 0")
def reuse_a_source_before_wait(x, out, rows, ids, sems):
    copy = pltpu.async_copy(rows, out, sems.at[0])
    rows[0, LANES] = lanes()
    copy.wait()


@planted("write before wait: scratch 1")
def change_indices_before_wait(x, out, rows, ids, sems):
    ids[...] = lanes()
    copy = pltpu.async_copy(x.at[ids], rows, sems.at[0])
    ids[...] = 15 - lanes()
    copy.wait()


@planted("start with no wait")
def never_wait(x, out, rows, ids, sems):
    pltpu.async_copy(x, rows, sems.at[0])


@planted("start with no wait")
def wait_for_too_little(x, out, rows, ids, sems):
    pltpu.async_copy(x, rows, sems.at[0])
    pltpu.make_async_copy(x.at[0], rows.at[0], sems.at[0]).wait()


@planted("start with no wait")
def leave_the_scope_of_a_target(x, out, rows, ids, sems):
    pl.run_scoped(lambda target: pltpu.make_async_copy(x, target, sems.at[0]).start(), SCRATCH[0])
    pltpu.make_async_copy(x, rows, sems.at[0]).wait()


@planted("wait with no start")
def wait_on_the_wrong_semaphore(x, out, rows, ids, sems):
    pltpu.async_copy(x, rows, sems.at[0])
    pltpu.make_async_copy(x, rows, sems.at[1]).wait()


@planted("overlapping writes: scratch 0")
def two_dmas_to_one_place(x, out, rows, ids, sems):
    for copy in [pltpu.async_copy(x.at[i], rows.at[0], sems.at[i]) for i in range(2)]:
        copy.wait()


@planted("overlapping writes: this subcore writes an element of output 0")
def write_hbm_twice(x, out, rows, ids, sems):
    pltpu.sync_copy(rows, out)
    pltpu.sync_copy(rows.at[0], out.at[5])


@planted("overlapping writes: one scatter names an element of output 0")
def scatter_a_row_twice(x, out, rows, ids, sems):
    pltpu.sync_copy(rows, out.at[lanes() // 2])


@planted("overlapping writes: one scatter names an element of scratch 1")
def scatter_a_lane_twice(x, out, rows, ids, sems):
    plsc.store_scatter(ids, [lanes() // 2], lanes())


@planted("read back")
def read_own_write(x, out, rows, ids, sems):
    pltpu.sync_copy(rows, out)
    pltpu.sync_copy(out, rows)


@planted(r"race between subcores: this one writes .* subcore \(0, 0\) writes", subcores=2)
def two_subcores_write_one_row(x, out, rows, ids, sems):
    pltpu.sync_copy(rows.at[0], out.at[0])


@planted("race between subcores: this one reads .* writes", subcores=2)
def read_a_neighbours_write(x, out, rows, ids, sems):
    pl.when(lax.axis_index("subcore") == 0)(lambda: pltpu.sync_copy(rows, out))
    pl.when(lax.axis_index("subcore") == 1)(lambda: pltpu.sync_copy(out, rows))


@planted("race between subcores: this one writes .* reads", subcores=2)
def write_what_a_neighbour_also_reads(x, out, rows, ids, sems):
    pltpu.sync_copy(out, rows)
    pl.when(lax.axis_index("subcore") == 1)(lambda: pltpu.sync_copy(rows, out))


@planted("race between subcores", cores=2)
def trust_a_barrier_across_cores(x, out, rows, ids, sems):
    pl.when(lax.axis_index("core") == 0)(lambda: pltpu.sync_copy(rows, out))
    plsc.subcore_barrier()
    pl.when(lax.axis_index("core") == 1)(lambda: pltpu.sync_copy(out, rows))


@planted("deadlock", subcores=2)
def miss_a_barrier(x, out, rows, ids, sems):
    pl.when(lax.axis_index("subcore") == 0)(plsc.subcore_barrier)


@planted("race between iterations")
def accumulate_across_iterations(x, out, rows, ids, sems):
    @plsc.parallel_loop(0, 4)
    def _(i):
        ids[...] += rows[i, LANES]


@planted("race between iterations")
def read_the_last_iterations_store(x, out, rows, ids, sems):
    @plsc.parallel_loop(1, 4, carry=jnp.int32(0))
    def _(i, total):
        rows[i, LANES] = rows[i - 1, LANES]
        return total + i


@planted(r"out of bounds: elements \[9, 17\) along axis 0 .* operand 0")
def copy_past_the_end(x, out, rows, ids, sems):
    pltpu.sync_copy(x.at[pl.ds(dynamic(9), 8)], rows.at[pl.ds(0, 8)])


@planted(r"out of bounds: elements \[0, 17\)")
def gather_a_row_past_the_end(x, out, rows, ids, sems):
    pltpu.sync_copy(x.at[lanes() + 1], rows)


@planted(r"out of bounds: elements \[-1,")
def gather_by_unwritten_indices(x, out, rows, ids, sems):
    pltpu.sync_copy(x.at[ids], rows)


@planted(r"out of bounds: elements \[-1, 0\)")
def load_before_the_start(x, out, rows, ids, sems):
    ids[...] = rows[dynamic(-1), LANES]


@planted(r"out of bounds: elements \[0, 272\) along axis 1")
def loop_past_the_end_of_a_row(x, out, rows, ids, sems):
    @plsc.parallel_loop(0, 257, 16)
    def _(column):
        rows[0, pl.ds(column, 16)] = lanes()


@planted("out of bounds")
def gather_a_lane_past_the_end(x, out, rows, ids, sems):
    ids[...] = plsc.load_gather(ids, [lanes() + 1])


@planted("unaligned DMA: the first HBM column is 64")
def copy_from_inside_a_tile(x, out, rows, ids, sems):
    pltpu.sync_copy(x.at[:, pl.ds(dynamic(64), 128)], rows.at[:, pl.ds(0, 128)])


@planted("unaligned DMA: the offset in VMEM is 4")
def copy_to_inside_a_granule(x, out, rows, ids, sems):
    pltpu.sync_copy(x.at[0, pl.ds(0, 128)], rows.at[0, pl.ds(dynamic(4), 128)])


@planted(r"false promise: pl.multiple_of\(4, 8\)")
def promise_too_much(x, out, rows, ids, sems):
    ids[...] = rows[pl.multiple_of(dynamic(4), 8), LANES]


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault(kernel, name):
    body, cause, mesh = FAULTS[name]
    with pytest.raises(KernelFault, match=f"^Kernel 'probe'.*{cause}"), simulate("v7x"):
        kernel(body, X.shape, scratch=SCRATCH, **mesh)(X)


@pytest.mark.versions
def test_a_fault_names_its_line_and_outranks_the_wrong_result(kernel):
    body = FAULTS["load_before_wait"][0]
    where = rf"subcore \(0, 0\), at .*test_faults.py:{body.__code__.co_firstlineno + 3}:"
    with pytest.raises(KernelFault, match=where), simulate("v7x"):
        np.testing.assert_array_equal(kernel(body, X.shape, scratch=SCRATCH)(X), X)


@pytest.mark.parametrize("name", ["write_hbm_twice", "two_subcores_write_one_row", "read_own_write"])
def test_rewrites_can_be_allowed(kernel, name):
    body, _, mesh = FAULTS[name]
    with simulate("v7x", allow_rewrites=True) as run:
        kernel(body, X.shape, scratch=SCRATCH, **mesh)(X)
    assert len(run.kernels) == 1


@pytest.mark.parametrize("name", ["read_a_neighbours_write", "two_dmas_to_one_place"])
def test_allowing_rewrites_allows_nothing_else(kernel, name):
    body, cause, mesh = FAULTS[name]
    with pytest.raises(KernelFault, match=cause), simulate("v7x", allow_rewrites=True):
        kernel(body, X.shape, scratch=SCRATCH, **mesh)(X)


@pytest.mark.versions
def test_an_operand_may_not_be_written(kernel):
    # From 0.12, JAX refuses this while it traces.
    with (
        pytest.raises((KernelFault, ValueError), match=r"write to an input|writes to input"),
        simulate("v7x"),
    ):
        kernel(lambda x, out, rows, *_: pltpu.sync_copy(rows, x), scratch=SCRATCH)(X)


def test_an_ignored_index_moves_nothing(kernel):
    def body(x, out, rows, ids, sems):
        ids[...] = jnp.where(lanes() < 3, 2 - lanes(), -1)
        pltpu.sync_copy(x.at[plsc.Indices(ids, ignored_value=-1)], rows)
        pltpu.sync_copy(rows, out)

    with simulate("v7x") as run:
        out = kernel(body, X.shape, scratch=SCRATCH)(X)
    np.testing.assert_array_equal(out, np.concatenate([X[2::-1], np.full((13, 256), -1)]))
    assert run.kernels[0].hbm_bytes_read == X[:3].nbytes


def test_a_dma_on_its_own_semaphore_is_done_at_its_wait(kernel):
    def body(x, out, rows, ids, sems):
        for i, copy in enumerate([pltpu.async_copy(x.at[i], rows.at[i], sems.at[i]) for i in range(2)]):
            copy.wait()
            pltpu.sync_copy(rows.at[i], out.at[i])

    with simulate("v7x"):
        np.testing.assert_array_equal(kernel(body, (2, 256), scratch=SCRATCH)(X), X[:2])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn])
def test_unwritten_memory_reads_as_nan(kernel, dtype):
    def copy_out_half(out, scratch):
        pltpu.sync_copy(scratch, out.at[pl.ds(0, 8)])

    with simulate("v6e"):
        out = kernel(copy_out_half, (16, 128), dtype, [pltpu.VMEM((8, 128), dtype)])()
    assert np.isnan(np.asarray(out, np.float32)).all()


def test_an_unknown_primitive_is_named(in_vmem, monkeypatch):
    monkeypatch.delitem(arithmetic.RULES, "exp")  # it must be one that lowers

    def compute(x, out):
        out[...] = jnp.exp(x[...])

    x = np.ones(16, np.float32)
    with pytest.raises(UnsupportedKernelError, match=r"'probe', at .*test_faults.py.* the primitive 'exp'"):
        in_vmem(compute, [x], x)
