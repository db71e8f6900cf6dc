"""Measure a release's errors against the confidential input."""

import argparse

from topdown.cli import options
from topdown.lab.evaluation.evaluate import evaluate


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_pipeline(parser)
    parser.add_argument("release", metavar="DIR", help="the release folder")
    parser.add_argument(
        "--out",
        required=True,
        metavar="REPORT",
        help="a folder outside the release, for the confidential report",
    )
    parser.add_argument(
        "--groups", metavar="QUERY", help="the query that defines diversity (default: the full table)"
    )


def execute(args: argparse.Namespace) -> None:
    print(
        evaluate(args.pipeline, args.release, args.out, overrides=options.overrides(args), groups=args.groups)
    )
