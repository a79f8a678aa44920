"""Runs one MoE layer on this device, then on a simulated TPU, and checks both against the reference."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import tpu_moe
from tpu_moe import reference

# With fewer routes a TPU would by default run no SparseCore kernel.
TOKENS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 320, 512, 256, 8, 2
TOLERANCE = reference.TOLERANCES["bfloat16"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chip", default="v7x", choices=["v5p", "v6e", "v7x"], help="the TPU to simulate")


def run(args: argparse.Namespace) -> int:
    print(f"{TOKENS} tokens, H {HIDDEN}, I {INTERMEDIATE}, top {TOP_K} of {EXPERTS} experts, bfloat16")

    print("\nOn this device")
    arguments = _make_layer()
    print(tpu_moe.explain(*arguments))
    tpu_moe.fused_moe_gmm(*arguments).block_until_ready()
    y, seconds = min((_timed(arguments) for _ in range(10)), key=lambda timed: timed[1])
    errors = [_report_error(y, arguments)]
    print(f"Time: {1e3 * seconds:.2f} ms a call, from Python")

    print(f"\nOn a simulated TPU {args.chip}", flush=True)
    with tpu_moe.simulate(args.chip) as simulation:
        arguments = _make_layer()
        print(tpu_moe.explain(*arguments), flush=True)
        y, seconds = _timed(arguments)
    for kernel in simulation.kernels:
        read, written = kernel.hbm_bytes_read / 1024, kernel.hbm_bytes_written / 1024
        print(f"{kernel.name} read {read:.0f} KiB of HBM and wrote {written:.0f} KiB")
    errors.append(_report_error(y, arguments))
    print(f"Time: {seconds:.1f} s to compile and simulate on the CPU, which says nothing of a TPU's speed")
    return int(max(errors) > TOLERANCE)


Layer = tuple[Array, tpu_moe.Experts, tpu_moe.Routing]


def _make_layer() -> Layer:
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1.0) -> Array:
        return jnp.asarray(rng.normal(0, scale, shape).astype(jnp.bfloat16))

    gate, up = (normal(EXPERTS, HIDDEN, INTERMEDIATE, scale=HIDDEN**-0.5) for _ in range(2))
    experts = tpu_moe.Experts(gate, up, normal(EXPERTS, INTERMEDIATE, HIDDEN, scale=INTERMEDIATE**-0.5))
    return normal(TOKENS, HIDDEN), experts, tpu_moe.route(normal(TOKENS, EXPERTS), TOP_K)


def _timed(arguments: Layer) -> tuple[Array, float]:
    start = time.perf_counter()
    y = jax.block_until_ready(tpu_moe.fused_moe_gmm(*arguments))
    return y, time.perf_counter() - start


def _report_error(y: Array, arguments: Layer) -> float:
    error = reference.relative_error(y, reference.fused_moe_gmm(*arguments))
    verdict = "within" if error <= TOLERANCE else "WRONG, over"
    print(f"Error: {error:.1e} against float64, {verdict} the limit of {TOLERANCE:.0e}")
    return error
