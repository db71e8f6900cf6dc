"""Arguments that several commands share."""

import argparse
from typing import Any


def add_pipeline(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pipeline", metavar="PIPELINE", help="the pipeline file")
    add_set(parser)


def add_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="set a dotted key; null removes it"
    )


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help="default: the machine's cores")


def add_noise(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, metavar="N", help="repeatable noise: the result is NOT private")
    parser.add_argument(
        "--draw-again", action="store_true", help="spend the budget once more on the same confidential input"
    )


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    from topdown.pipeline.document import parse_overrides  # It loads pandas, which `run` puts off.

    return parse_overrides(args.set)
