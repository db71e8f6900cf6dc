"""Set topdown beside cell keys, random rounding, suppression and swapping, on error and on risk.

python benchmarks/methods.py PIPELINE [--replicates N] [--areas N]
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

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
VARIANTS = {"topdown": {}, "topdown, bayes": {"postprocess.estimator": "bayes"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", type=Path, help="one with the attribute voting_age")
    parser.add_argument("--replicates", type=int, default=3)
    parser.add_argument("--areas", type=int, default=1000, help="smallest areas to attack in each run")
    args = parser.parse_args()
    settings = {
        "pipeline": str(args.pipeline.resolve()),
        "variants": VARIANTS,
        "methods": METHODS,
        "reconstruction": {"areas": args.areas},
        "replicates": args.replicates,
    }
    with TemporaryDirectory() as folder:
        result = topdown.experiment(settings, folder, workers=1)
    rows = result.results.query("query == '' and breakdown != 'reconstruction'")
    table = rows.pivot_table("mean", ["metric", "geography", "group"], "variant", sort=False)
    print(table.sort_index(level="metric", sort_remaining=False).round(3).to_csv())


if __name__ == "__main__":
    main()
