"""Find the best split of the budget for a pipeline's targets."""

import argparse

from topdown.cli import options
from topdown.lab.tuning.optimize import TRIALS, optimize


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_pipeline(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="the pipeline file to write")
    parser.add_argument(
        "--smallest-budget", action="store_true", help="also find the least budget that meets every target"
    )
    parser.add_argument(
        "--trials",
        type=int,
        default=TRIALS,
        metavar="N",
        help="splits to simulate if input.public is true; 0 reads no input (default: %(default)s)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace FILE, even if it is PIPELINE")


def execute(args: argparse.Namespace) -> None:
    optimum = optimize(
        args.pipeline,
        args.out,
        smallest_budget=args.smallest_budget,
        trials=args.trials,
        overwrite=args.overwrite,
        overrides=options.overrides(args),
    )
    print(optimum)
