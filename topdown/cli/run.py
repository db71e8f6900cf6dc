"""Make a release, or finish an interrupted one."""

import argparse

import topdown
from topdown.cli import options
from topdown.engine.forking import prepare_workers


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_pipeline(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the release folder")
    options.add_workers(parser)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="an existing Dask cluster on shared storage")
    options.add_noise(parser)
    parser.add_argument(
        "--measurements", metavar="OTHER_DIR", help="post-process this release's measurements again"
    )


def execute(args: argparse.Namespace) -> None:
    if args.scheduler is None and (args.workers or 0) > 1:
        prepare_workers()  # They load their libraries while this process loads its own.
    summary = topdown.run(
        args.pipeline,
        args.out,
        overrides=options.overrides(args),
        workers=args.workers,
        scheduler=args.scheduler,
        seed=args.seed,
        measurements=args.measurements,
        draw_again=args.draw_again,
    )
    print(summary)
