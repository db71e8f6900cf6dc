"""Make a table for a level, an overlay or your own areas."""

import argparse

from topdown.publish.tabulate import tabulate


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("release", metavar="DIR", help="a release")
    add(
        "--geography",
        metavar="NAME",
        help="a level or an overlay; with --areas, that file's column of groups",
    )
    add("--by", nargs="+", action="extend", default=[], metavar="ATTRIBUTE", help="attributes or recodes")
    add(
        "--interval", type=float, metavar="0.9", help="add the unbiased estimate, its error and this interval"
    )
    add("--zeros", action="store_true", help="keep the rows that count nobody, as --interval does")
    add("--areas", metavar="FILE", help="your own list of smallest areas")
    add("--areas.column", dest="column", metavar="NAME", help="its ids; default: headed as in the geography")
    add("--areas.encoding", dest="encoding", metavar="NAME", help="its encoding, if not UTF-8")
    add("--areas.sheet", dest="sheet", metavar="NAME", help="its sheet, if it is a workbook")
    add("--out", required=True, metavar="FILE", help="a new .csv, .csv.gz or .parquet file")


def execute(args: argparse.Namespace) -> None:
    tabulate(
        args.release,
        args.geography,
        args.by,
        interval=args.interval,
        zeros=args.zeros,
        areas=args.areas,
        area_column=args.column,
        encoding=args.encoding,
        sheet=args.sheet,
        out=args.out,
    )
