"""Measure the errors of a release, or of another system's file, against the confidential input."""

import argparse

from topdown.cli import options
from topdown.lab.evaluation.evaluate import evaluate


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_pipeline(parser)
    # With nargs="?", argparse before Python 3.12 would not find the folder after an option.
    parser.add_argument(
        "release", metavar="[DIR]", help="the release folder, unless --protected"
    ).required = False
    parser.add_argument(
        "--protected", metavar="FILE", help="records or counts from another system, laid out as the input is"
    )
    parser.add_argument("--count", metavar="COLUMN", help="that file's column of counts, if not the input's")
    parser.add_argument(
        "--out",
        required=True,
        metavar="REPORT",
        help="a folder outside the release, for the confidential report",
    )
    parser.add_argument(
        "--groups", metavar="QUERY", help="the query that defines diversity (default: the most detailed)"
    )


def execute(args: argparse.Namespace) -> None:
    print(
        evaluate(
            args.pipeline,
            args.release,
            args.out,
            protected=args.protected,
            count=args.count,
            overrides=options.overrides(args),
            groups=args.groups,
        )
    )
