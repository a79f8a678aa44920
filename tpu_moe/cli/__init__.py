"""`python -m tpu_moe`. Each command is a module with a docstring, `add_arguments(parser)` and `run(args)`."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

import jax

from tpu_moe.cli import bench, check, demo, explain

COMMANDS = {"demo": demo, "check": check, "explain": explain, "bench": bench}
MAX_MESSAGE_LENGTH = 600


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, with no usage. A long one loses its middle, so that the cause and the fix both stay."""
        line, half = " ".join(message.split()), MAX_MESSAGE_LENGTH // 2
        if len(line) > MAX_MESSAGE_LENGTH:
            line = f"{line[:half]} ... {line[-half:]}"
        self.exit(2, f"{self.prog}: {line}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="tpu-moe", description="Mixture-of-Experts kernels for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    command = commands.choices[args.command]
    try:
        jax.devices()
    except RuntimeError as error:  # such as a JAX_PLATFORMS that names an absent device
        command.error(str(error))
    try:
        return COMMANDS[args.command].run(args)
    except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        command.error(str(error))  # the package's errors name their cause and fix
