"""Show what a ledger has spent, on what, and what is left."""

import argparse
from pathlib import Path

from topdown.privacy.accounting import REPORTING_DELTA, figure
from topdown.release.spending import ledger


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the ledger, as in privacy.ledger.path")
    parser.add_argument(
        "--delta",
        default=REPORTING_DELTA,
        help=f"the delta at which compositions are shown (default: {figure(REPORTING_DELTA)})",
    )


def execute(args: argparse.Namespace) -> None:
    print(ledger(args.file, delta=args.delta))
