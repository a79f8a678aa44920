"""Puts every model's TensorCore kernels through the TPU compiler's layout passes. It needs no TPU.

make .passes
python -m benchmarks.compiler_passes [--models NAME ...] [--shards 1 2 4 8 16] [--chips v5p v6e v7x]
"""

import argparse
import itertools
from collections.abc import Sequence

import jax

from benchmarks.compiler_passes import cases, run_passes
from benchmarks.tensor_core_traffic import CONFIGS
from tpu_moe.shapes import LayerShape


def main(arguments: Sequence[str] | None = None) -> None:
    models = sorted(path.stem for path in CONFIGS.iterdir())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=models, default=models, metavar="NAME")
    parser.add_argument("--shards", nargs="+", type=int, default=[1, 2, 4, 8, 16], help="tensor shards")
    parser.add_argument("--chips", nargs="+", choices=cases.CHIPS, default=cases.CHIPS)
    options = parser.parse_args(arguments)

    seen: set[int] = set()
    refused = 0
    for model, shards, chip in itertools.product(options.models, options.shards, options.chips):
        shape, new = LayerShape.from_file(CONFIGS / f"{model}.json"), []
        for name, text in (module for case in cases.of_model(shape, shards) for module in case.modules(chip)):
            if (key := hash((chip, text))) not in seen:
                seen.add(key)
                new.append((name, text))
        refusals = [verdict for verdict in run_passes(new, chip) if verdict.refusal]
        refused += len(refusals)
        print(f"{model}, 1 of {shards} shards, {chip}: {len(refusals)} of {len(new)} refused", flush=True)
        for verdict in refusals:
            print(f"  {verdict.kernel}: {verdict.refusal}")
        jax.clear_caches()
    print(f"{refused} of {len(seen)} modules refused")
    raise SystemExit(refused > 0)


if __name__ == "__main__":
    main()
