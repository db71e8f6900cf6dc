"""Test the privacy claim empirically."""

import argparse

from topdown.cli import options
from topdown.common.errors import CheckError
from topdown.lab.audits import noise, reconstruction
from topdown.lab.evaluation import attack as matching


def configure(parser: argparse.ArgumentParser) -> None:
    audits = parser.add_subparsers(dest="audit", required=True)
    _configure_noise(audits.add_parser("noise", help="attack the measuring stage, on invented inputs"))
    _configure_reconstruction(
        audits.add_parser("reconstruction", help="rebuild your own records from exact and protected tables")
    )


def execute(args: argparse.Namespace) -> None:
    {"noise": _noise, "reconstruction": _reconstruction}[args.audit](args)


def _configure_noise(parser: argparse.ArgumentParser) -> None:
    options.add_pipeline(parser)
    parser.add_argument(
        "--trials",
        type=int,
        metavar="N",
        help="of each input (default: 1,000 to 50,000, by the schema's size)",
    )


def _noise(args: argparse.Namespace) -> None:
    audit = noise.audit_noise(args.pipeline, overrides=options.overrides(args), trials=args.trials)
    print(audit)
    if not audit.passed:
        raise CheckError("the measurements reveal more than is claimed; publish nothing made with this code")


def _configure_reconstruction(parser: argparse.ArgumentParser) -> None:
    options.add_pipeline(parser)
    parser.add_argument(
        "--margin",
        action="append",
        nargs="+",
        default=[],
        metavar="NAME",
        help="a query, or attributes to cross; repeat it (default: the queries short of full detail)",
    )
    parser.add_argument(
        "--epsilon",
        nargs="*",
        default=reconstruction.EPSILONS,
        metavar="E",
        help="budgets to try beside the pipeline's own (default: %(default)s)",
    )
    for name, default, purpose in (
        ("--replicates", reconstruction.REPLICATES, "releases simulated at each budget"),
        ("--areas", matching.AREAS, "the most smallest areas to rebuild, chosen at random"),
        ("--seed", 0, "of the sample and the simulated noise"),
    ):
        parser.add_argument(
            name, type=int, default=default, metavar="N", help=f"{purpose} (default: {default})"
        )


def _reconstruction(args: argparse.Namespace) -> None:
    audit = reconstruction.audit_reconstruction(
        args.pipeline,
        overrides=options.overrides(args),
        margins=[names[0] if len(names) == 1 else names for names in args.margin],
        epsilons=args.epsilon,
        replicates=args.replicates,
        areas=args.areas,
        seed=args.seed,
    )
    print(audit)
