"""The `simulate` block: what it records, what it changes in JAX, and that all of it ends with the block."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tpu_moe_kernels.simulator import KernelFault, active_chip, simulate

pytestmark = pytest.mark.versions

X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)


@pytest.fixture
def gather(kernel):
    """Gathers as many rows as the chip has lanes."""

    def body(x, indices, out, index_vmem, rows):
        pltpu.sync_copy(indices.at[pl.ds(0, len(rows))], index_vmem)
        pltpu.sync_copy(x.at[index_vmem], rows)
        pltpu.sync_copy(rows, out)

    def call(x, indices):
        lanes = pltpu.get_tpu_info().sparse_core.num_lanes
        scratch = [pltpu.VMEM((lanes,), jnp.int32), pltpu.VMEM((lanes, 128), x.dtype)]
        return kernel(body, (lanes, 128), x.dtype, scratch)(x, indices)

    return call


def double_first_rows(x):
    def step(x, out):
        out[:4] = 2 * x[:4]

    shape = jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type)
    blocks = pl.BlockSpec((8, 128), lambda i: (i, 0))
    return pl.pallas_call(step, shape, grid=(len(x) // 8,), in_specs=[blocks], out_specs=blocks)(x)


def test_the_chip_is_in_jits_key_and_each_block_lists_its_own_kernels(gather):
    jitted, indices = jax.jit(gather), np.arange(31, 15, -1, np.int32)
    for chip, lanes in [("v7x", 16), ("v6e", 8), ("v5p", 8), ("v7x", 16)]:
        with simulate(chip) as run:
            for _ in range(3):
                np.testing.assert_array_equal(jitted(X, indices), X[indices[:lanes]])
        found = [(kernel.name, kernel.hbm_bytes_read, kernel.hbm_bytes_written) for kernel in run.kernels]
        assert found == [("probe", lanes * (4 + 512), lanes * 512)] * 3


def test_the_list_is_complete_on_exit_though_nobody_waits_for_the_results(gather):
    slow, jitted = jax.jit(lambda a: (a @ a @ a)[:32, :128]), jax.jit(gather)
    with simulate("v7x") as run:
        for function in (jitted, jitted, jitted, gather):
            function(slow(jnp.ones((1024, 1024))), np.zeros(16, np.int32))
    assert len(run.kernels) == 4


def test_a_loop_records_every_execution(gather):
    with simulate("v7x") as run:
        rotate = np.roll(np.arange(16, dtype=np.int32), 1)
        y = jax.lax.fori_loop(0, 5, lambda _, x: gather(x, rotate), X[:16])
    np.testing.assert_array_equal(y, np.roll(X[:16], 5, 0))
    assert len(run.kernels) == 5


def test_blocks_nest_and_nothing_leaks():
    with simulate("v5p"):
        with simulate("v7x"):
            assert (active_chip().device_kind, pltpu.get_tpu_info().generation) == ("TPU7x", 7)
        assert (active_chip().name, pltpu.get_tpu_info().sparse_core.num_cores) == ("v5p", 4)
        double_first_rows(X)
    assert active_chip() is None
    if jax.default_backend() == "cpu":
        with pytest.raises(ValueError, match="Unsupported TPU device kind"):
            pltpu.get_tpu_info()
        with pytest.raises(ValueError, match="Only interpret mode"):
            double_first_rows(X)


def test_an_unknown_chip_is_refused():
    with pytest.raises(ValueError, match=r"chip='v5e' .* \['v5p', 'v6e', 'v7x'\]"), simulate("v5e"):
        pass


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_core_map_runs_and_its_unwritten_output_is_nan():
    @jax.jit
    def copy_half(x):
        source, target = jax.new_ref(x), jax.new_ref(jax.lax.empty(x.shape, x.dtype))

        @pl.core_map(plsc.ScalarSubcoreMesh(axis_name="core", num_cores=2), name="half")
        def _():
            rows = pl.ds(8 * jax.lax.axis_index("core"), 8)
            pltpu.sync_copy(source.at[rows], target.at[rows])

        return target[...]

    with simulate("v6e") as run:
        y = copy_half(X)
    np.testing.assert_array_equal(y, np.where(np.arange(32)[:, None] < 16, X, np.nan))
    assert [kernel.name for kernel in run.kernels] == ["half"]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_both_kinds_of_kernel_run_on_every_device_of_a_mesh(gather, axis_type):
    mesh, rows = jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu")[:4]), PartitionSpec("d")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=PartitionSpec())
    def total(x, indices):
        return jax.lax.psum(double_first_rows(gather(x, indices)), "d")

    def place(*arrays):
        return jax.device_put(arrays, NamedSharding(mesh, rows))

    indices = np.tile(np.arange(7, -1, -1, np.int32), 4)
    with simulate("v6e") as run:
        y = np.asarray(total(*place(X, indices)))
    np.testing.assert_array_equal(y[:4], 2 * X.reshape(4, 8, 128).sum(0)[:3:-1])
    assert np.isnan(y[4:]).all() and len(run.kernels) == 4

    indices[9] = 8  # one device faults, and the others must not wait for it
    with pytest.raises(KernelFault, match="out of bounds"), simulate("v6e"):
        total(*place(X, indices))
