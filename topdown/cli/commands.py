"""The table of commands and their options.

A command calls the function of `topdown` that has its name, so `audit noise` calls `audit_noise`. Each option
is passed under its `dest`, and only if it is given, so the defaults are the function's own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Option:
    """One argument of a command. `settings` are those of argparse's `add_argument`."""

    def __init__(self, name: str, metavar: str | None, help: str, **settings: Any) -> None:
        self.name = name
        self.settings = {"help": help, **settings}
        self.settings |= {"metavar": metavar} if metavar else {"action": "store_true"}


class Command(NamedTuple):
    purpose: str
    examples: Sequence[str]
    """What follows the command's name."""
    options: Sequence[Option]


def _flag(name: str, help: str) -> Option:
    return Option(name, None, help)


def _number(name: str, help: str) -> Option:
    return Option(name, "N", help, type=int)


def _list(name: str, metavar: str, help: str) -> Option:
    return Option(name, metavar, help, nargs="+", action="extend")


def _out(metavar: str, help: str) -> Option:
    return Option("--out", metavar, help, required=True)


_SET = Option("--set", "KEY=VALUE", "change a dotted key; null removes it", action="append", dest="overrides")
_PIPELINE = Option("pipeline", "PIPELINE", "the pipeline file"), _SET
_RELEASE = Option("release", "DIR", "a release")
_NEW_FOLDER = _out("DIR", "a new or empty folder")
_WORKERS = _number("--workers", "how many processes work at once (default: up to the machine's cores)")
_SCHEDULER = Option("--scheduler", "ADDRESS", "an existing Dask cluster, whose workers see the same files")
_NOISE = (
    _number("--seed", "repeatable noise: the result is NOT private"),
    _flag("--draw-again", "spend the budget once more on the same confidential input"),
)

GROUPS = {
    "audit": "test the privacy claim by experiment",
    "import": "make input files and a pipeline from the US Census Bureau's formats",
}
"""The first words of the commands that have two."""

COMMANDS = {
    "run": Command(
        "make a release, or finish an interrupted one",
        [
            "pipeline.yaml --out release",
            "pipeline.yaml --out again --measurements release --set postprocess.estimator=bayes",
        ],
        [
            *_PIPELINE,
            _out("DIR", "the release folder"),
            _WORKERS,
            _SCHEDULER,
            *_NOISE,
            Option("--measurements", "OTHER_DIR", "make tables from this release's noisy counts, at no cost"),
        ],
    ),
    "plan": Command(
        "show what needs attention, the errors to expect, the budget and the time of a run",
        ["pipeline.yaml --set privacy.rho=0.5", "pipeline.yaml --details"],
        [
            *_PIPELINE,
            _flag("--details", "add the noise, and the privacy loss at other deltas and for groups"),
            _flag("--json", "print everything as JSON"),
            _WORKERS,
            _number("--records", "how many you expect, which narrows the estimate of time"),
            Option(
                "--group", "K", "add the details, for K people at once", type=int, nargs="+", dest="groups"
            ),
            _number("--respondents", "in the local model, how many you expect in all"),
        ],
    ),
    "check": Command(
        "read the input and refuse what run would, without spending anything",
        ["pipeline.yaml"],
        [*_PIPELINE, _WORKERS, *_NOISE],
    ),
    "verify": Command(
        "check that a release is whole, adds up, keeps its rules and spent what it says",
        ["release --replay"],
        [
            Option("folders", "DIR", "a release; of several, the ties are checked too", nargs="+"),
            _flag("--replay", "make the tables again from the noisy counts"),
            _WORKERS,
        ],
    ),
    "replicate": Command(
        "repeat a release's method on its own tables, for margins of error",
        ["release --out replicates"],
        [
            _RELEASE,
            _out("REPLICATES", "a new folder, or one to finish or to add runs to"),
            _number("--runs", "how many times to repeat it (default: 20)"),
            _list("--tied-to", "DIR", "the releases that it takes counts from, if they are not beside it"),
            _WORKERS,
            _SCHEDULER,
        ],
    ),
    "tabulate": Command(
        "make a table for a level, an overlay or your own areas",
        ["release --geography county --by hispanic --out counties.csv"],
        [
            _RELEASE,
            Option("--geography", "NAME", "a level or an overlay; with --areas, its column of groups"),
            _list("--by", "ATTRIBUTE", "attributes or recodes"),
            _list(
                "--where",
                "NAME=VALUES",
                "count only these, as in sex=female, 'race=[1, 2]' or 'age={from: 65, to: 115}'",
            ),
            Option(
                "--recode",
                "NAME=RECODE",
                "a new recode, as in 'stage={of: age, breaks: [0, 18, 65]}'",
                action="append",
                dest="recodes",
            ),
            _flag("--share", "add each count's part of its area's total"),
            Option("--mean", "NAME", "add a declared sum, and its mean"),
            Option("--difference", "AREA", "give the first area's figures less the second's", nargs=2),
            Option("--replicates", "DIR", "add margins of error, from what `topdown replicate` made"),
            Option(
                "--interval",
                "0.9",
                "the margins' coverage; without --replicates, add the unbiased estimate and its interval",
                type=float,
            ),
            _flag("--zeros", "keep the rows that count nobody, as an interval does"),
            _flag("--modelled", "show and mark the figures that nothing measured"),
            Option("--areas", "FILE", "your own list of areas, of any level"),
            Option("--areas.column", "NAME", "its ids (default: as in the geography)", dest="area_column"),
            Option("--areas.encoding", "NAME", "its encoding, if not UTF-8", dest="encoding"),
            Option("--areas.sheet", "NAME", "its sheet, if it is a workbook", dest="sheet"),
            Option("--out", "FILE", "a new .csv, .csv.gz, .parquet or .xlsx file (default: the terminal)"),
        ],
    ),
    "export": Command(
        "write a release as microdata, tables, SDMX or the US Census Bureau's formats",
        ["release --format xlsx --out tables.xlsx"],
        [
            _RELEASE,
            Option("--format", "FORMAT", "one of {formats}", required=True),
            _out("PATH", "a new folder; or a new file for microdata, ppmf and xlsx"),
            Option("--tables", "FILE", "csv, xlsx, sdmx: a YAML file with other tables, recodes and labels"),
            Option("--areas", "FILE", "csv, xlsx, sdmx: your list of areas, whose columns --tables may name"),
            Option("--replicates", "DIR", "csv, xlsx, sdmx: add margins of error, from `topdown replicate`"),
            Option("--interval", "0.9", "the margins' coverage", type=float),
            _flag("--modelled", "write and mark figures or records that nothing measured"),
            Option("--housing", "DIR", "pl94: a release of housing units, for table H1"),
        ],
    ),
    "fit": Command(
        "fit a linear or logistic regression on the confidential records",
        ["examples/models/pension.yaml --out pension"],
        [
            Option("model", "MODEL", "the model file"),
            _SET,
            _out("DIR", "the folder for the coefficients"),
            *_NOISE,
        ],
    ),
    "ledger": Command(
        "show what has been spent and what is left",
        ["ledger.db"],
        [
            Option("path", "FILE", "the ledger, as in privacy.ledger.path"),
            Option("--delta", "DELTA", "at which all releases together are shown (default: 1e-10)"),
        ],
    ),
    "evaluate": Command(
        "measure a release's errors against the confidential input",
        ["pipeline.yaml release --out report", "pipeline.yaml --protected swapped.csv --out report"],
        [
            *_PIPELINE,
            Option("release", "[DIR]", "the release folder, unless --protected"),
            Option("--protected", "FILE", "records or counts from another system, laid out as the input is"),
            Option("--count", "COLUMN", "that file's column of counts, if not the input's"),
            _out("REPORT", "a folder outside the release, for the confidential report"),
            Option("--groups", "QUERY", "the query that defines diversity (default: the most detailed)"),
        ],
    ),
    "optimize": Command(
        "find the best split of the budget for a pipeline's targets",
        ["pipeline.yaml --smallest-budget --out tuned.yaml"],
        [
            *_PIPELINE,
            _out("FILE", "the pipeline file to write"),
            _flag("--smallest-budget", "also find the least budget that meets every target"),
            _number("--trials", "splits to simulate if input.public is true; 0 reads no input (default: 20)"),
            _flag("--overwrite", "replace FILE, even if it is PIPELINE"),
        ],
    ),
    "experiment": Command(
        "compare variants of a pipeline over repeated runs",
        ["experiment.yaml --out results"],
        [
            Option("file", "FILE", "the experiment file; --set changes its base pipeline"),
            _SET,
            _out("DIR", "the folder for the results and the report"),
            _number("--replicates", "runs of each variant, in place of the file's number"),
            _WORKERS,
            Option("--scheduler", "ADDRESS", "an existing Dask cluster, which gets the input"),
        ],
    ),
    "audit noise": Command(
        "try to tell two invented inputs apart from their noisy counts",
        ["pipeline.yaml"],
        [*_PIPELINE, _number("--trials", "of each input (default: from 1,000 to 50,000, by the cells)")],
    ),
    "audit reconstruction": Command(
        "rebuild your own records from exact and protected tables",
        ["pipeline.yaml --epsilon 1 10"],
        [
            *_PIPELINE,
            Option(
                "--margin",
                "NAME",
                "a query, or attributes to cross; repeat it (default: the queries short of full detail)",
                action="append",
                nargs="+",
                dest="margins",
            ),
            Option("--epsilon", "E", "other budgets to try (default: 16 4 1)", nargs="*", dest="epsilons"),
            _number("--replicates", "releases simulated at each budget (default: 3)"),
            _number("--areas", "how many smallest areas to rebuild, chosen at random (default: 2000)"),
            _number("--seed", "of the sample and the simulated noise (default: 0)"),
        ],
    ),
    "synth": Command(
        "write a synthetic country and its pipeline",
        ["--blocks 2000 --out country"],
        [
            Option("--blocks", "N", "5900000 is the size of the US", type=int, required=True),
            _NEW_FOLDER,
            _number("--seed", "picks the country (default: 0)"),
            Option("--format", "FORMAT", "of the files: parquet, the default, or csv"),
            Option("--schema", "SCHEMA", "pl94, the default, or dhc, which adds detailed tables tied to it"),
        ],
    ),
    "import pl94": Command(
        "read PL 94-171 summary files in the 2020 layout",
        ["summary-files --out state"],
        [Option("folder", "FOLDER", "holds each state's header and three segments"), _NEW_FOLDER],
    ),
    "import ppmf": Command(
        "read a microdata file with a row for each person",
        ["persons.csv --blocks blocks.csv --out state"],
        [
            Option("file", "FILE", "separated by commas or pipes; or a folder of such files"),
            Option("--blocks", "FILE", "a public table of every block, with a column geoid"),
            _flag("--public", "the PPMF is public, so it needs no --blocks"),
            Option("--encoding", "NAME", "of the text files (default: utf-8)"),
            _NEW_FOLDER,
        ],
    ),
}
