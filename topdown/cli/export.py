"""Write a release as microdata, tables or the US Census Bureau's formats."""

import argparse

from topdown.publish.export import FORMATS, export


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("release", metavar="DIR", help="a release")
    add("--format", required=True, choices=list(FORMATS))
    add(
        "--out",
        required=True,
        metavar="PATH",
        help="a new folder; or a new file for microdata, ppmf and xlsx",
    )
    add("--tables", metavar="FILE", help="csv, xlsx: a YAML file with other tables, recodes and labels")
    add("--areas", metavar="FILE", help="csv, xlsx: your own list of areas, whose columns --tables may name")
    add("--replicates", metavar="DIR", help="csv, xlsx: add margins of error, from `topdown replicate`")
    add("--interval", type=float, metavar="0.9", help="the margins' coverage")
    add("--modelled", action="store_true", help="write and mark figures or records that nothing measured")
    add("--housing", metavar="DIR", help="pl94: a release of housing units, for table H1")


def execute(args: argparse.Namespace) -> None:
    export(
        args.release,
        args.out,
        format=args.format,
        tables=args.tables,
        areas=args.areas,
        interval=args.interval,
        replicates=args.replicates,
        modelled=args.modelled,
        housing=args.housing,
    )
