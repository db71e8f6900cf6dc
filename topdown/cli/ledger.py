"""Show what a ledger has spent, on what, and what is left."""

import argparse
from pathlib import Path

from topdown.privacy.accounting import figure
from topdown.privacy.ledger import ledger
from topdown.release.spending import DELTA


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the ledger, as in privacy.ledger.path")
    parser.add_argument(
        "--delta", default=DELTA, help=f"the delta at which compositions are shown (default: {figure(DELTA)})"
    )


def execute(args: argparse.Namespace) -> None:
    print(ledger(args.file, delta=args.delta))
