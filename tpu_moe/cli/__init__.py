"""`python -m tpu_moe`. Each command is a module with a docstring, `add_arguments(parser)` and `run(args)`."""

import argparse
from collections.abc import Sequence

from tpu_moe.cli import bench, check, demo, explain

COMMANDS = {"demo": demo, "check": check, "explain": explain, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tpu-moe", description="Mixture-of-Experts kernels for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command].run(args)
    except (
        ValueError,
        TypeError,
        OSError,
        ModuleNotFoundError,
    ) as error:  # the package's errors name their cause and fix
        parser.exit(2, f"{parser.prog} {args.command}: {error}\n")
