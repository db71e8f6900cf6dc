"""Differentially private, non-negative, integer and consistent small-area tables.

The names in `__all__` are the whole public interface. Every module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from topdown.audits.noise import audit_noise
    from topdown.audits.reconstruction import audit_reconstruction
    from topdown.engine.run import run
    from topdown.engine.verify import verify
    from topdown.errors import CheckError, UserError
    from topdown.evaluation.evaluate import evaluate
    from topdown.experiments.experiment import experiment
    from topdown.exporting import export
    from topdown.inference.tabulate import tabulate
    from topdown.ledgers import ledger
    from topdown.planning.plan import plan
    from topdown.privacy.reports import randomise
    from topdown.tuning.optimize import optimize
    from topdown.us.pl94 import import_pl94
    from topdown.us.ppmf import import_ppmf
    from topdown.us.synth import synth

__all__ = [
    "CheckError",
    "UserError",
    "audit_noise",
    "audit_reconstruction",
    "evaluate",
    "experiment",
    "export",
    "import_pl94",
    "import_ppmf",
    "ledger",
    "optimize",
    "plan",
    "randomise",
    "run",
    "synth",
    "tabulate",
    "verify",
]

# Each name is imported on first use, so that a worker loads only what its tasks need.
_HOMES = {
    "CheckError": "errors",
    "UserError": "errors",
    "audit_noise": "audits.noise",
    "audit_reconstruction": "audits.reconstruction",
    "evaluate": "evaluation.evaluate",
    "experiment": "experiments.experiment",
    "export": "exporting",
    "import_pl94": "us.pl94",
    "import_ppmf": "us.ppmf",
    "ledger": "ledgers",
    "optimize": "tuning.optimize",
    "plan": "planning.plan",
    "randomise": "privacy.reports",
    "run": "engine.run",
    "synth": "us.synth",
    "tabulate": "inference.tabulate",
    "verify": "engine.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'topdown' has no attribute {name!r}")
    return getattr(import_module(f"topdown.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
