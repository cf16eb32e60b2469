"""The `d2-guard` command."""

import argparse
import sys
from collections.abc import Sequence

from d2_ddp_guard.cli import doctor

_COMMANDS = {"doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    """0 with no error, 1 with an error finding, 2 on wrong use."""
    parser = argparse.ArgumentParser(prog="d2-guard", description="Find out why a detector will not train.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.HELP, description=command.HELP))
    args = parser.parse_args(argv)
    try:
        return int(_COMMANDS[args.command].run(args))
    except ModuleNotFoundError as missing:
        print(f"d2-guard: {missing}", file=sys.stderr)
        return 2
