"""Set topdown beside cell keys, random rounding, suppression and swapping, at the ε that matches each.

python benchmarks/methods.py PIPELINE OUT [--replicates N] [--areas N]
"""

import argparse
from pathlib import Path

import yaml

import topdown

METHODS = {
    "cell key, variance 1": {"method": "cell-key", "max_change": 2, "variance": 1},
    "cell key, variance 0.15": {"method": "cell-key", "max_change": 2, "variance": "0.15"},
    "rounding to 3": {"method": "rounding", "base": 3},
    "rounding to 5": {"method": "rounding", "base": 5},
    "suppression under 3": {"method": "suppression", "threshold": 3},
    "swapping 2%": {"method": "swapping", "rate": "2%", "similar": ["voting_age"]},
    "swapping 5%": {"method": "swapping", "rate": "5%", "similar": ["voting_age"]},
}


def with_defaults(path: Path) -> dict:
    """Changes that declare a pipeline's queries as its tables, and leave every choice to the engine."""
    given = yaml.safe_load(path.read_text(encoding="utf-8"))
    if "tables" in given:
        return {}
    tables = {name: {"by": by} for name, by in given["queries"].items() if by}
    return {"tables": tables, "queries": None, "privacy.split": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", type=Path, help="one with the attribute voting_age")
    parser.add_argument("out", type=Path, help="a folder for the report, which has the errors by geography")
    parser.add_argument("--replicates", type=int, default=3)
    parser.add_argument("--areas", type=int, default=1000, help="smallest areas to attack in each run")
    args = parser.parse_args()
    settings = {
        "pipeline": str(args.pipeline.resolve()),
        "set": with_defaults(args.pipeline),
        "methods": METHODS,
        "reconstruction": {"areas": args.areas},
        "replicates": args.replicates,
    }
    result = topdown.experiment(settings, args.out, workers=1)
    print(result, result.matches.round(3).to_csv(index=False), sep="\n\n")


if __name__ == "__main__":
    main()
