"""Prints the kernels, tiles, memory and floor time of a model's layer on a chip, which need not be here."""

import argparse
import contextlib
import dataclasses
import math

import jax
import jax.numpy as jnp

import tpu_moe
from tpu_moe.benchmarking import Workload
from tpu_moe.cli import chips, memory, workload

_GATHERS = ("ragged_gather_v", "tensor_core_one_hot_gather", "xla_gather")  # each writes a row for each route


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser)
    parser.add_argument("--tokens", type=workload.token_count, default=1024, help="default: %(default)s")
    parser.add_argument("--chip", type=str.lower, choices=chips.NAMES, help="default: this device")


def run(args: argparse.Namespace) -> int:
    layer, tokens = workload.from_arguments(args), args.tokens
    chip = chips.by_name(args.chip) if args.chip else chips.by_device_kind(jax.devices()[0].device_kind)
    x = jax.ShapeDtypeStruct((tokens, layer.shape.hidden), layer.dtype)
    ids, weights = (jax.ShapeDtypeStruct((tokens, layer.shape.top_k), t) for t in (jnp.int32, jnp.float32))
    with jax.sharding.use_abstract_mesh(chip.mesh) if chip and args.chip else contextlib.nullcontext():
        experts = jax.eval_shape(layer.random_experts)
        routing = tpu_moe.Routing(ids, weights)  # type: ignore[arg-type]
        explanation = tpu_moe.explain(x, experts, routing, activation_dtype=layer.activation_dtype)
    print(f"{tokens} tokens, {workload.describe(layer)}\n\n{explanation}\n")

    kernels = [step.kernel for step in explanation.steps]
    gathers_rows = any(kernel.startswith(_GATHERS) for kernel in kernels)
    parts = {"weights": experts.nbytes} | memory.activation_bytes(layer, tokens, gathers_rows=gathers_rows)
    if kernels[-1] == "tensor_core_gmm":  # no kernel follows, so the matmul sums the rows itself
        del parts["rows before the sum"]
    print("Memory, for the routed experts of one layer")
    for name, count in parts.items():
        print(f"  {name:22}{memory.size(count):>10}")
    total, capacity = sum(parts.values()), ""
    if chip:
        verdict = ", so it does not fit" if total > chip.memory_bytes else ""
        capacity = f" of {memory.size(chip.memory_bytes)}{verdict}"
    print(f"  {'together':22}{memory.size(total):>10}{capacity}\n")
    print(
        _floor(layer, tokens, experts.nbytes, chip) if chip else "Floor: unknown for this device; pass --chip"
    )
    return 0


def _floor(layer: Workload, tokens: int, weight_bytes: int, chip: chips.Chip) -> str:
    seconds = layer.floor_seconds(tokens, weight_bytes, chip.ceilings)
    free_memory = dataclasses.replace(chip.ceilings, bytes_per_second=math.inf)
    limit = "arithmetic" if layer.floor_seconds(tokens, weight_bytes, free_memory) == seconds else "memory"
    return (
        f"Floor: {1e6 * seconds:.1f} us, set by {limit}, for uniform routing. "
        f"It is a bound from {chip.source}, not a measured time."
    )
