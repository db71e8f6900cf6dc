"""Read the input and refuse what `run` would, without spending anything."""

import argparse

import topdown
from topdown.cli import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_pipeline(parser)
    options.add_workers(parser)
    options.add_noise(parser)


def execute(args: argparse.Namespace) -> None:
    counted = topdown.check(
        args.pipeline,
        overrides=options.overrides(args),
        workers=args.workers,
        seed=args.seed,
        draw_again=args.draw_again,
    )
    print(counted)
