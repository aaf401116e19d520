"""The command line: ``factorgraph demo`` and ``factorgraph infer``."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from factorgraph.errors import FactorGraphError
from factorgraph.models.exchange import command

DEMOS = ("regimes", "mosaic", "manifold", "tanks")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = argparse.ArgumentParser("factorgraph", description="Message passing on factor graphs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="run the examples and draw them into this folder")
    demo.add_argument("name", nargs="?", choices=DEMOS, help="one example; by default all")
    demo.set_defaults(run=_demo)
    infer = commands.add_parser("infer", help="answer a query on a BIF or UAI file")
    command.add_arguments(infer)
    infer.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (FactorGraphError, OSError) as error:
        print(f"factorgraph: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _demo(args: argparse.Namespace) -> int:
    for name in [args.name] if args.name else DEMOS:
        importlib.import_module(f"factorgraph.models.demos.{name}").run(Path())
    return 0


if __name__ == "__main__":
    sys.exit(main())
