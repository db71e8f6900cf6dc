"""Make a table for a level, an overlay or your own areas."""

import argparse
from collections.abc import Sequence
from typing import Any

import pandas as pd

from topdown.common import terminal
from topdown.common.errors import UserError
from topdown.pipeline.document import parse
from topdown.publish.tabulate import tabulate

_MOST_PRINTED = 5_000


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
        "--where",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUES",
        help="count only these, as in sex=female, 'race=[1, 2]' or 'age={from: 65, to: 115}'",
    )
    add(
        "--recode",
        action="append",
        default=[],
        metavar="NAME=RECODE",
        help="a new recode, as in 'stage={of: age, breaks: [0, 18, 65]}'",
    )
    add("--share", action="store_true", help="add each count's part of its area's total")
    add("--mean", metavar="NAME", help="add a declared sum, and its mean")
    add("--difference", nargs=2, metavar="AREA", help="give the first area's figures less the second's")
    add("--replicates", metavar="DIR", help="add margins of error, from what `topdown replicate` made")
    add(
        "--interval",
        type=float,
        metavar="0.9",
        help="the margins' coverage; without --replicates, add the unbiased estimate and its interval",
    )
    add("--zeros", action="store_true", help="keep the rows that count nobody, as an interval does")
    add("--modelled", action="store_true", help="show and mark the figures that nothing measured")
    add("--areas", metavar="FILE", help="your own list of areas, of any level")
    add("--areas.column", dest="column", metavar="NAME", help="its ids; default: headed as in the geography")
    add("--areas.encoding", dest="encoding", metavar="NAME", help="its encoding, if not UTF-8")
    add("--areas.sheet", dest="sheet", metavar="NAME", help="its sheet, if it is a workbook")
    add("--out", metavar="FILE", help="a new .csv, .csv.gz, .parquet or .xlsx file; default: the terminal")


def execute(args: argparse.Namespace) -> None:
    table = tabulate(
        args.release,
        args.geography,
        args.by,
        where=_named("--where", args.where),
        recodes=_named("--recode", args.recode),
        share=args.share,
        mean=args.mean,
        difference=args.difference,
        interval=args.interval,
        replicates=args.replicates,
        zeros=args.zeros,
        modelled=args.modelled,
        areas=args.areas,
        area_column=args.column,
        encoding=args.encoding,
        sheet=args.sheet,
        out=args.out,
    )
    if table is not None:
        print(_text(table))


def _named(option: str, settings: Sequence[str]) -> dict[str, Any]:
    named = {}
    for setting in settings:
        name, _, value = (part.strip() for part in setting.partition("="))
        if not name or not value:
            raise UserError(f"{option} {setting}: expected a name, = and its value; --help has examples")
        if name in named:
            raise UserError(
                f"{option}: {name} is given twice. Give it once, with any values as a list [a, b]"
            )
        named[name] = parse(value, f"{option} {name}")
    return named


def _text(table: pd.DataFrame) -> str:
    headings = list(table.columns)
    rows = ([_cell(value) for value in row] for row in table.head(_MOST_PRINTED).itertuples(index=False))
    grid = terminal.table(rows, headings, right_from=headings.index("count"))
    rest = len(table) - _MOST_PRINTED
    return grid + f"\n... and {rest:,} more rows. Give --out for all of them" * (rest > 0)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if value != value:
        return ""
    return f"{value:.0f}" if value.is_integer() else f"{value:.{4 if abs(value) < 1 else 2}f}"
