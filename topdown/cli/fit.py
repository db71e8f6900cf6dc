"""Fit a regression on the confidential records."""

import argparse

from topdown.cli import options
from topdown.models.fit import fit


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model file")
    options.add_set(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the coefficients")
    options.add_noise(parser)


def execute(args: argparse.Namespace) -> None:
    print(
        fit(
            args.model,
            args.out,
            overrides=options.overrides(args),
            seed=args.seed,
            draw_again=args.draw_again,
        )
    )
