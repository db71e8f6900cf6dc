"""Check a release: hashes, integers, sums, invariants, constraints and budget arithmetic."""

import argparse

from topdown.cli import options
from topdown.engine.verify import verify


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a release; of several, the ties are checked too"
    )
    parser.add_argument("--replay", action="store_true", help="make the tables again from the measurements")
    options.add_workers(parser)


def execute(args: argparse.Namespace) -> None:
    for number, folder in enumerate(args.folders):
        others = args.folders[:number] + args.folders[number + 1 :]
        print(verify(folder, tied_to=others, replay=args.replay, workers=args.workers))
