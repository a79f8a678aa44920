"""Faults and traffic go to the `simulate` block that ran the kernel, whatever other blocks are open."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tpu_moe_kernels.simulator import KernelFault, active_chip, simulate

pytestmark = pytest.mark.versions

X = np.arange(16, dtype=np.int32)
RACE = "race between subcores"


def copy(x, out, vmem):
    pltpu.sync_copy(x, vmem)
    pltpu.sync_copy(vmem, out)


@pytest.fixture
def sound(kernel):
    return jax.jit(kernel(copy, scratch=[pltpu.VMEM((16,), jnp.int32)]))


@pytest.fixture
def racy(kernel):
    """Two subcores write the same output, which only `allow_rewrites` permits."""
    return jax.jit(kernel(copy, scratch=[pltpu.VMEM((16,), jnp.int32)], subcores=2))


@contextlib.contextmanager
def block_in_another_thread(**options):
    with ThreadPoolExecutor(1) as thread:
        block = simulate("v7x", **options)
        run = thread.submit(block.__enter__).result()
        try:
            yield run
        finally:
            assert thread.submit(block.__exit__, None, None, None).exception() is None


@pytest.mark.parametrize("allow_rewrites", [False, True])
def test_a_later_block_of_another_thread_takes_no_fault_and_no_traffic(sound, racy, allow_rewrites):
    with (
        pytest.raises(KernelFault, match=RACE),
        simulate("v7x") as own,
        block_in_another_thread(allow_rewrites=allow_rewrites) as other,
    ):
        sound(X)
        racy(X)
    assert (len(own.kernels), other.kernels) == (1, [])


def test_a_strict_block_of_another_thread_forbids_nothing(racy):
    with simulate("v7x", allow_rewrites=True), block_in_another_thread():
        np.testing.assert_array_equal(racy(X), X)


@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_threads_that_share_a_compiled_function_each_get_their_own_calls(racy, ahead_of_time):
    with simulate("v7x", allow_rewrites=True):
        racy(X)
        function = racy.lower(X).compile() if ahead_of_time else racy
    all_open = threading.Barrier(4, timeout=120)

    def work(calls, allow_rewrites):
        with simulate("v7x", allow_rewrites=allow_rewrites) as run:
            all_open.wait()
            for _ in range(calls):
                function(jnp.asarray(X) + 1)  # nobody waits for the input or the result
            all_open.wait()
        return len(run.kernels)

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(work, *job) for job in [(20, True), (30, True), (25, False), (0, False)]]
    assert [jobs[i].result() for i in (0, 1, 3)] == [20, 30, 0]
    assert isinstance(jobs[2].exception(), KernelFault)


def test_the_innermost_block_takes_the_fault_and_each_lists_the_traffic(sound, racy):
    with simulate("v7x", allow_rewrites=True) as outer:
        with pytest.raises(KernelFault, match=RACE), simulate("v7x") as inner:
            sound(X)
            racy(X)
        np.testing.assert_array_equal(racy(X), X)
    assert (len(outer.kernels), len(inner.kernels)) == (2, 1)


def test_a_call_outside_any_block_raises_its_own_fault(racy):
    with simulate("v7x"):
        compiled = racy.lower(X).compile()
    with block_in_another_thread(allow_rewrites=True), pytest.raises(KernelFault, match=RACE):
        compiled(X)


def test_a_call_with_no_result_is_waited_for(racy):
    @jax.jit
    def update(ref):
        slow = jnp.ones((512, 512)) * ref[0]
        ref[...] = racy((slow @ slow @ slow)[0, :16].astype(jnp.int32))

    for _ in range(2):
        with pytest.raises(KernelFault, match=RACE), simulate("v7x"):
            update(jax.new_ref(jnp.asarray(X)))


def test_tasks_whose_blocks_overlap_in_one_thread(racy):
    async def work(allow_rewrites, pauses):
        with simulate("v7x", allow_rewrites=allow_rewrites) as run:
            for _ in range(pauses):
                await asyncio.sleep(0)
            racy(X)
        return len(run.kernels)

    async def both():
        return await asyncio.gather(work(False, 1), work(True, 2), return_exceptions=True)

    first, second = asyncio.run(both())
    assert isinstance(first, KernelFault) and second == 1
    assert active_chip() is None and jax.default_device.value is None
