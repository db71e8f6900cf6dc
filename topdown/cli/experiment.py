"""Compare variants of a pipeline over replicates."""

import argparse

from topdown.cli import options
from topdown.common.errors import CheckError
from topdown.lab.experiments.experiment import experiment


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the experiment file; --set changes its base pipeline")
    options.add_set(parser)
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the folder for the results and the report"
    )
    parser.add_argument("--replicates", type=int, metavar="N", help="in place of the file's")
    options.add_workers(parser)
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="an existing Dask cluster, which gets the input"
    )


def execute(args: argparse.Namespace) -> None:
    result = experiment(
        args.file,
        args.out,
        overrides=options.overrides(args),
        replicates=args.replicates,
        workers=args.workers,
        scheduler=args.scheduler,
    )
    print(result)
    if result.failures:
        raise CheckError(
            f"{len(result.failures)} of {len(result.variants)} variants failed; the rest are reported"
        )
