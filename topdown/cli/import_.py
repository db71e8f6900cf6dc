"""Write input files and a pipeline from the US Census Bureau's formats."""

import argparse

from topdown.us.pl94 import import_pl94
from topdown.us.ppmf import import_ppmf


def configure(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(dest="format", required=True)
    pl94 = formats.add_parser("pl94", help="PL 94-171 summary files in the 2020 layout")
    pl94.add_argument("folder", metavar="FOLDER", help="holds each state's header and three segments")
    ppmf = formats.add_parser("ppmf", help="a microdata file with a row for each person")
    ppmf.add_argument("file", metavar="FILE", help="separated by commas or pipes; or a folder of such files")
    ppmf.add_argument("--blocks", metavar="FILE", help="a public table of every block, with a column geoid")
    ppmf.add_argument("--public", action="store_true", help="the PPMF is public, so it needs no --blocks")
    ppmf.add_argument("--encoding", metavar="NAME", help="of the text files (default: utf-8)")
    for each in pl94, ppmf:
        each.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")


def execute(args: argparse.Namespace) -> None:
    if args.format == "pl94":
        import_pl94(args.folder, args.out)
    else:
        import_ppmf(args.file, args.out, blocks=args.blocks, encoding=args.encoding, public=args.public)
