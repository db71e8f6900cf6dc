"""Write a release as microdata, tables or the US Census Bureau's formats."""

import argparse

from topdown.publish.export import FORMATS, export


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", metavar="DIR", help="a release")
    parser.add_argument("--format", required=True, choices=list(FORMATS))
    parser.add_argument(
        "--out",
        required=True,
        metavar="PATH",
        help="a new folder; or a new file for microdata, ppmf and xlsx",
    )
    parser.add_argument("--tables", metavar="FILE", help="csv, xlsx: a YAML file whose tables section to use")
    parser.add_argument("--housing", metavar="DIR", help="pl94: a release of housing units, for table H1")


def execute(args: argparse.Namespace) -> None:
    export(args.release, args.out, format=args.format, tables=args.tables, housing=args.housing)
