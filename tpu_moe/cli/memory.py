"""The memory that a layer takes, by calculation, and whether this machine has it."""

import contextlib
import os
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from tpu_moe.benchmarking import Workload

_FIX = "pass fewer --tokens, or pass --shards or --quantize"


def size(count: float) -> str:
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / scale:.1f} {unit}"


def activation_bytes(layer: Workload, tokens: int, *, gathers_rows: bool) -> dict[str, int]:
    """Before any padding. There is a row for each route, even on one shard."""
    shape, itemsize = layer.shape, jnp.dtype(layer.dtype).itemsize
    routes = tokens * shape.top_k
    written = 4 if layer.dtype == jnp.float16 else itemsize  # float16 could overflow between the kernels
    gathered, hidden = (itemsize, written) if layer.activation_dtype is None else (1, 1)
    memory = {"input and output": 2 * tokens * shape.hidden * itemsize}
    if gathers_rows:
        memory["gathered rows"] = routes * shape.hidden * gathered
    memory["hidden rows"] = routes * shape.intermediate * hidden
    memory["rows before the sum"] = routes * shape.hidden * written
    return memory


def check_fit(layer: Workload, tokens: int, device: jax.Device, workspace_bytes: int | None = None) -> None:
    """Raises if timing the layer cannot fit. Until the compiler gives the workspace, it is calculated."""
    shape, weights = layer.shape, jax.eval_shape(layer.random_experts).nbytes
    activations = activation_bytes(layer, tokens, gathers_rows=False)
    if workspace_bytes is None:
        workspace_bytes = activations["hidden rows"] + activations["rows before the sum"]
    logit_count = layer.logit_sets(tokens) * tokens * shape.num_experts
    inputs_and_outputs = layer.logit_sets(tokens) * activations["input and output"] + 4 * logit_count
    visited = weights * min(shape.top_k, layer.local_experts) // layer.local_experts  # the reference's copy
    on_device = weights + visited + inputs_and_outputs + workspace_bytes
    # The logits are drawn in float64, and the reference holds a few float64 copies of one matrix.
    on_host = max(12 * logit_count, 6 * tokens * shape.hidden, 32 * shape.hidden * shape.intermediate)

    host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if device.platform == "cpu":
        needs = [("this machine", on_device + on_host, host_memory)]
    else:
        device_memory = (device.memory_stats() or {}).get("bytes_limit", host_memory)
        needs = [("the device", on_device, device_memory), ("the host", visited + on_host, host_memory)]
    for place, needed, present in needs:
        if needed > present:
            raise ValueError(
                f"timing {tokens} tokens takes {size(needed)}, of which the experts are {size(weights)}, "
                f"and {place} has {size(present)}; {_FIX}"
            )


@contextlib.contextmanager
def naming_exhaustion() -> Iterator[None]:
    """For memory that the machine has, but that this process cannot get."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise ValueError(f"the free memory ran out; {_FIX}") from error
        raise
