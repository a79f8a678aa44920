"""Each rule of the checker, broken and kept, and lowering for a chip that is not there."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tpu_moe_kernels.simulator import (
    HardwareRuleError,
    check_hardware_rules,
    chip_mesh,
    lower_for_chip,
    simulate,
)

pytestmark = pytest.mark.versions

KIB = 1024


def spec(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def pipelined_copy(kernel, shape, block, dtype=jnp.float32):
    def body(x, out):
        def step(source, target):
            target[...] = source[...]

        blocks = pl.BlockSpec(block, lambda *index: index)
        grid = tuple(size // part for size, part in zip(shape, block, strict=True))
        pltpu.emit_pipeline(step, grid=grid, in_specs=[blocks], out_specs=[blocks])(x, out)

    return kernel(body, shape, dtype)


def test_vmem_counts_double_buffers_against_each_chips_budget(kernel):
    shape = (1 << 20, 4096)  # 16 GiB, which is never allocated
    copy = pipelined_copy(kernel, shape, (8, 4096))
    [checked] = check_hardware_rules(copy, spec(*shape), chip="v7x")
    assert (checked.name, checked.vmem_bytes, checked.vmem_budget) == ("probe", 4 * 128 * KIB, 512 * KIB)
    with pytest.raises(HardwareRuleError, match=r"VMEM over budget: it needs 524,288 .* has 262,144"):
        check_hardware_rules(copy, spec(*shape), chip="v6e")


def test_scopes_add_up_when_nested_and_not_in_sequence(kernel):
    def body(out, padded):
        block = pltpu.VMEM((8, 1024), jnp.float32)
        pl.run_scoped(lambda a: pl.run_scoped(lambda b: pltpu.sync_copy(b, out), block), block)
        pl.run_scoped(lambda c: pltpu.sync_copy(out, c), block)

    call = kernel(body, (8, 1024), jnp.float32, [pltpu.VMEM((5, 100), jnp.float32)])
    assert check_hardware_rules(call, chip="v5p")[0].vmem_bytes == 2 * 32 * KIB + 8 * 128 * 4


@pytest.mark.parametrize(
    ("shape", "dtype", "key", "complaint"),
    [
        ((16, 512), jnp.float32, (slice(3, 4), slice(128, 256)), None),
        ((16, 200), jnp.float32, (slice(0, 8), slice(128, 200)), None),
        ((16, 512), jnp.float32, (slice(0, 8), slice(64, 192)), "the first HBM column is 64"),
        ((16, 512), jnp.float32, (slice(0, 8), slice(0, 96)), "the end of the HBM columns is 96"),
        ((16, 512), jnp.bfloat16, (slice(8, 16), slice(0, 128)), None),
        ((16, 512), jnp.bfloat16, (slice(2, 10), slice(0, 128)), "the first 16-bit HBM row is 2"),
        ((16, 512), jnp.bfloat16, (slice(0, 1), slice(0, 128)), "the end of the 16-bit HBM rows is 1"),
        ((512,), jnp.int32, (slice(8, 9),), None),
        ((512,), jnp.int32, (slice(4, 20),), "the offset in HBM is 4, which is not a multiple of 8"),
    ],
)
def test_alignment(kernel, shape, dtype, key, complaint):
    size = tuple(part.stop - part.start for part in key)
    call = kernel(lambda x, out, vmem: pltpu.sync_copy(x.at[key], vmem), scratch=[pltpu.VMEM(size, dtype)])
    if complaint is None:
        assert len(check_hardware_rules(call, spec(*shape, dtype=dtype), chip="v7x")) == 1
    else:
        with pytest.raises(HardwareRuleError, match=f"unaligned DMA: {complaint}.*test_rules.py"):
            check_hardware_rules(call, spec(*shape, dtype=dtype), chip="v7x")


def test_a_pipelines_narrow_block_is_unaligned_wherever_it_starts(kernel):
    with pytest.raises(HardwareRuleError, match="the number of HBM columns is 64"):
        check_hardware_rules(pipelined_copy(kernel, (64, 512), (8, 64)), spec(64, 512), chip="v7x")


def test_indirect_dma_takes_only_32_bits(kernel):
    def body(x, out, rows):
        pltpu.sync_copy(x.at[jnp.arange(16)], rows)

    call = kernel(body, scratch=[pltpu.VMEM((16, 128), jnp.bfloat16)])
    with pytest.raises(HardwareRuleError, match="indirect DMA of bfloat16"):
        check_hardware_rules(call, spec(64, 128, dtype=jnp.bfloat16), chip="v7x")


def test_no_scatter_add_to_hbm(kernel):
    def body(out, rows):
        pltpu.sync_copy(rows, out.at[jnp.arange(16)], add=True)

    with pytest.raises(HardwareRuleError, match="scatter-add to HBM"):
        check_hardware_rules(kernel(body, (64, 128), scratch=[pltpu.VMEM((16, 128), jnp.int32)]), chip="v7x")


def test_no_float16(kernel):
    copy = pipelined_copy(kernel, (16, 128), (16, 128), jnp.float16)
    with pytest.raises(HardwareRuleError, match="float16"):
        check_hardware_rules(copy, spec(16, 128, dtype=jnp.float16), chip="v7x")


def test_no_unused_operand(kernel):
    call = kernel(lambda x, unused, out: pltpu.sync_copy(x, out), dtype=jnp.float32)
    with pytest.raises(HardwareRuleError, match="unused operand: with operand 1 unread"):
        check_hardware_rules(call, spec(16), spec(16), chip="v7x")


def test_semaphores_are_counted_with_those_of_scopes_and_pipelines(kernel):
    def holding(count):
        def body(x, out, semaphores):
            blocks = pl.BlockSpec((8, 128), lambda i: (i, 0))
            copy = pltpu.emit_pipeline(lambda *_: None, grid=(2,), in_specs=[blocks], out_specs=[blocks])
            pl.run_scoped(lambda _: copy(x, out), pltpu.SemaphoreType.DMA((2, 3)))
            pl.run_scoped(lambda _: None, pltpu.SemaphoreType.DMA((6,)))  # in sequence, so not added

        return kernel(body, (16, 128), jnp.float32, [pltpu.SemaphoreType.DMA((count,))])

    x = jnp.zeros((16, 128))
    assert check_hardware_rules(holding(49), x, chip="v7x")[0].semaphores == 49 + 6 + 2 * 2
    assert check_hardware_rules(holding(50), x, chip="v6e")[0].semaphores == 60  # no limit is known
    complaint = "too many semaphores: it holds 60, .* a subcore has 59"
    with pytest.raises(HardwareRuleError, match=complaint):
        check_hardware_rules(holding(50), x, chip="v7x")
    with pytest.raises(HardwareRuleError, match=complaint), simulate("v7x"):
        holding(50)(x)


def test_eight_words_are_aligned_on_v7x_though_a_vector_has_sixteen(kernel):
    def body(x, out, words):
        @pl.loop(0, 4)
        def _(block):
            pltpu.sync_copy(x.at[pl.ds(8 * block, 8)], words)
            pltpu.sync_copy(words, out.at[pl.ds(24 - 8 * block, 8)])

    x = jnp.arange(32)
    with simulate("v7x"):
        out = kernel(body, (32,), scratch=[pltpu.VMEM((8,), jnp.int32)], tiled=False)(x)
    assert out.tolist() == x.reshape(4, 8)[::-1].ravel().tolist()


def test_simulate_refuses_a_kernel_that_does_not_fit(kernel):
    call = kernel(lambda out, vmem: None, scratch=[pltpu.VMEM((128, 1024), jnp.float32)])
    with pytest.raises(HardwareRuleError, match="VMEM over budget"), simulate("v6e"):
        call()


@pytest.mark.parametrize(
    ("dtype", "limit", "complaint"),
    [
        (jnp.float32, 16 << 20, None),
        (jnp.float32, 15 << 20, "VMEM over budget: it needs 16,777,216"),
        (jnp.float32, 1 << 30, "vmem_limit_bytes is 1,073,741,824"),
        (jnp.float16, 16 << 20, "float16"),
    ],
)
def test_tensor_core_kernels_are_checked_too(dtype, limit, complaint):
    def step(x, out):
        out[...] = x[...]

    x, blocks = spec(8192, 1024, dtype=dtype), pl.BlockSpec((1024, 1024), lambda i: (i, 0))
    options = pltpu.CompilerParams(vmem_limit_bytes=limit)
    call = pl.pallas_call(step, x, grid=(8,), in_specs=[blocks], out_specs=blocks, compiler_params=options)
    if complaint is None:
        [checked] = check_hardware_rules(call, x, chip="v7x")
        assert (checked.on_sparse_core, checked.vmem_bytes) == (False, 16 << 20)
    else:
        with pytest.raises(HardwareRuleError, match=complaint):
            check_hardware_rules(call, x, chip="v7x")


@pytest.mark.parametrize("chip", ["v4", "v5e", "v5p", "v6e", "v7x"])
def test_lowering_sees_the_chip(chip):
    def generation():
        return jnp.zeros(pltpu.get_tpu_info().generation)

    assert lower_for_chip(generation, chip=chip).out_info.shape == (int(chip[1]),)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_chips_is_lowered_and_checked(kernel, axis_type):
    mesh, rows = chip_mesh("v6e", {"expert": 8}, axis_type), PartitionSpec("expert")
    copy = jax.shard_map(pipelined_copy(kernel, (16,), (8,)), mesh=mesh, in_specs=rows, out_specs=rows)
    x = jax.ShapeDtypeStruct((128,), jnp.float32, sharding=NamedSharding(mesh, rows))
    assert "tpu_custom_call" in lower_for_chip(copy, x, chip=mesh).as_text()
    assert [checked.name for checked in check_hardware_rules(copy, x, chip=mesh)] == ["probe"]
