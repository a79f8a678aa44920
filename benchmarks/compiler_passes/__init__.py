"""Puts TensorCore kernels through the TPU compiler's published layout passes, with no TPU.

Lowering accepts layouts that these passes refuse. They are older than today's compiler, and cover neither
SparseCore kernels nor spills.
"""

import base64
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

from tpu_moe_kernels.simulator import lower_for_chip

FOLDER = Path(__file__).resolve().parents[2] / ".passes"
INSTALL = "pip install --no-deps --target .passes jax==0.8.1 jaxlib==0.8.1"
SERIALIZATION_VERSION = 9  # the newest that jaxlib 0.8.1 reads


@dataclass(frozen=True)
class Verdict:
    kernel: str
    operations: int = 0  # on vector registers, in the whole kernel
    refusal: str | None = None


def modules(function: Callable[..., Any], *arguments: Any, chip: str) -> Iterator[tuple[str, str]]:
    """The name and the Mosaic module of each TensorCore kernel that `function` calls."""
    for line in lower_for_chip(function, *arguments, chip=chip).as_text().splitlines():
        if name := re.search(r'@tpu_custom_call.*kernel_name = "(tensor_core_\w+)"', line):
            body = re.search(r"body\\22: ?\\22([\w+/=]+)", line)
            assert body is not None
            yield name[1], _in_the_older_version(base64.b64decode(body[1]))


def _in_the_older_version(bytecode: bytes) -> str:
    context = mlir.make_ir_context()
    tpu.register_dialect(context)
    context.allow_unregistered_dialects = True
    with context, ir.Location.unknown():
        module = ir.Module.parse(bytecode).operation
        write = f"mosaic-serde{{serialize=true target-version={SERIALIZATION_VERSION}}}"
        PassManager.parse(f"builtin.module(mosaic-serde{{serialize=false}},{write})").run(module)
        return module.get_asm(print_generic_op_form=True)


def run_passes(named: list[tuple[str, str]], chip: str, *, count: bool = False) -> list[Verdict]:
    """A verdict for each of `modules`. To `count` their operations takes far longer."""
    if not FOLDER.is_dir():
        raise FileNotFoundError(f"The compiler's passes are not in {FOLDER}. Run: {INSTALL}")
    verdicts: list[Verdict] = []
    while left := named[len(verdicts) :]:
        process = subprocess.run(
            [sys.executable, Path(__file__).with_name("run_passes.py"), chip[1], *["--count"] * count],
            input=json.dumps([text for _, text in left]),
            env=os.environ | {"PYTHONPATH": str(FOLDER), "PYTHONWARNINGS": "ignore"},
            capture_output=True,
            text=True,
        )
        results = list(map(json.loads, process.stdout.splitlines()))
        if len(results) < len(left):  # some passes refuse a module by aborting
            results.append({"refusal": process.stderr[:1000]})
        verdicts += (Verdict(name, **result) for (name, _), result in zip(left, results, strict=False))
    return verdicts
