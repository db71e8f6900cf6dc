"""The commands as `--help` shows them. Each has a module of its name, with `configure` and `execute`."""

PURPOSES = {
    "run": "make a release, or finish an interrupted one",
    "plan": "show the budget, the noise, the expected errors and the cost of a pipeline",
    "verify": "check a release",
    "replicate": "repeat a release's method on its own tables, for margins of error",
    "tabulate": "make a table for a level, an overlay or your own areas",
    "export": "write a release as microdata, tables or the US Census Bureau's formats",
    "fit": "fit a linear or logistic regression on the confidential records",
    "ledger": "show what has been spent and what is left",
    "evaluate": "measure a release's errors against the confidential input",
    "optimize": "find the best split of the budget for a pipeline's targets",
    "experiment": "compare variants of a pipeline over replicates",
    "audit": "test the privacy claim empirically",
    "synth": "write a synthetic country and its pipeline",
    "import": "make input files and a pipeline from the US Census Bureau's formats",
}

EXAMPLES = (
    "topdown run pipeline.yaml --out release",
    "topdown run pipeline.yaml --out again --measurements release --set postprocess.estimator=bayes",
    "topdown plan pipeline.yaml --set privacy.rho=0.5",
    "topdown verify release --replay",
    "topdown replicate release --out replicates",
    "topdown tabulate release --geography county --by hispanic --out counties.csv",
    "topdown export release --format xlsx --out tables.xlsx",
    "topdown fit examples/models/pension.yaml --out pension",
    "topdown ledger ledger.db",
    "topdown evaluate pipeline.yaml release --out report",
    "topdown evaluate pipeline.yaml --protected swapped.csv --out report",
    "topdown optimize pipeline.yaml --smallest-budget --out tuned.yaml",
    "topdown experiment experiment.yaml --out results",
    "topdown audit noise pipeline.yaml",
    "topdown audit reconstruction pipeline.yaml --epsilon 1 10",
    "topdown synth --blocks 2000 --out country",
    "topdown import pl94 summary-files --out state",
    "topdown import ppmf persons.csv --blocks blocks.csv --out state",
)
