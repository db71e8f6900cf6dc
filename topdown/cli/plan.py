"""Show the budget, the noise, the expected errors and the cost of a pipeline."""

import argparse
import json

from topdown.cli import options
from topdown.lab.planning.plan import GROUPS, plan


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_pipeline(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    options.add_workers(parser)
    parser.add_argument("--records", type=int, metavar="N", help="how many are expected, for the time")
    parser.add_argument(
        "--group", type=int, nargs="+", default=GROUPS, metavar="K", help="show the loss for K people at once"
    )
    parser.add_argument(
        "--respondents", type=int, metavar="N", help="local model: how many are expected in all"
    )


def execute(args: argparse.Namespace) -> None:
    result = plan(
        args.pipeline,
        overrides=options.overrides(args),
        workers=args.workers,
        groups=args.group,
        respondents=args.respondents,
        records=args.records,
    )
    print(json.dumps(result.as_dict(), indent=2, allow_nan=False) if args.json else result)
