"""Write a synthetic country and a pipeline for it."""

import argparse

from topdown.us.synth import FORMATS, SCHEMAS, synth


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--blocks", type=int, required=True, metavar="N", help="5900000 is the size of the US"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="picks the country (default: 0)")
    parser.add_argument(
        "--format", choices=FORMATS, default="parquet", help="of the files (default: parquet)"
    )
    parser.add_argument(
        "--schema",
        choices=SCHEMAS,
        default="pl94",
        help="dhc adds detailed tables that are tied to the redistricting release (default: pl94)",
    )


def execute(args: argparse.Namespace) -> None:
    synth(args.blocks, args.out, seed=args.seed, format=args.format, schema=args.schema)
