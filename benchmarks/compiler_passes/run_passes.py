"""Runs Mosaic's layout passes on modules, down to vector registers, and prints a JSON line for each.

    python run_passes.py GENERATION [--count] < modules.json

It needs jaxlib 0.8.1, the last release that ships the passes, so it runs in a process of its own.
"""

import json
import re
import sys
from typing import Any

from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu

# The one operation of ours that 0.8.1 lacks. Any other elementwise one has the same layout.
LOGISTIC = re.compile(r'"stable_mosaic.tpu.logistic"\((%\w+)\)( <?\{[^}]*\}>?)?')
EXPONENTIAL = r'"stable_mosaic.math.exp"(\1) {fastmath = #arith.fastmath<none>}'


def pipeline(generation: int, counting: bool) -> str:
    unit = 128 if generation < 6 else 256

    def on_chip(name: str, options: str = "") -> str:
        return (
            f"func.func({name}{{hardware-generation={generation} sublane-count=8 lane-count=128 {options}}})"
        )

    passes = [
        "mosaic-serde{serialize=false}",
        on_chip("tpu-infer-memref-layout"),
        "canonicalize,cse",
        on_chip("pre-canonicalization-optimization"),
        on_chip("tpu-canonicalize-mosaic", "compatibility-mode=true"),
        "canonicalize,cse",
        on_chip("tpu-infer-vector-layout"),
        on_chip("tpu-relayout-insertion"),
        on_chip(
            "tpu-apply-vector-layout",
            f"mxu-contracting-size={unit} mxu-noncontracting-size={unit} max-sublanes-in-scratch=72",
        ),
        *(["cse,canonicalize,cse"] if counting else []),  # it refuses nothing, and takes the most time
    ]
    return f"builtin.module({','.join(passes)})"


def verdict(text: str, generation: int, counting: bool) -> dict[str, Any]:
    context = mlir.make_ir_context()
    tpu.register_dialect(context)
    context.allow_unregistered_dialects = True
    with context, ir.Location.unknown():
        try:
            module = ir.Module.parse(LOGISTIC.sub(EXPONENTIAL, text))
            PassManager.parse(pipeline(generation, counting)).run(module.operation)
        except ir.MLIRError as error:
            return {"refusal": "\n".join(line[:400] for line in str(error).splitlines()[:4])}
        if not counting:
            return {}
        return {"operations": len(re.findall(r'\b(?:tpu|arith|vector|math)\.[a-z_]+[ "]', str(module)))}


if __name__ == "__main__":
    for module_text in json.load(sys.stdin):
        print(json.dumps(verdict(module_text, int(sys.argv[1]), "--count" in sys.argv)), flush=True)
