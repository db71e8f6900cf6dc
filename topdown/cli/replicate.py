"""Repeat a release's method on its own tables, for margins of error. It reads no input and spends nothing."""

import argparse

from topdown.cli import options
from topdown.publish.replicate import replicate


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("release", metavar="DIR", help="a release")
    add("--out", required=True, metavar="REPLICATES", help="a new folder, or one to finish or to add runs to")
    add("--runs", type=int, default=20, metavar="N", help="default: 20")
    add(
        "--tied-to",
        nargs="+",
        action="extend",
        default=[],
        metavar="DIR",
        help="the releases that it takes counts from, if they are not beside it",
    )
    options.add_workers(parser)
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster, whose workers see the same files")


def execute(args: argparse.Namespace) -> None:
    replicate(
        args.release,
        args.out,
        runs=args.runs,
        tied_to=args.tied_to,
        workers=args.workers,
        scheduler=args.scheduler,
    )
