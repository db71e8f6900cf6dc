"""Differentially private, non-negative, integer and consistent small-area tables.

The names in `__all__` are the whole public interface. Every module is private.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":  # Locks, permissions and signals are all those of Unix.
    sys.exit("topdown does not run on Windows itself: install it in WSL, the Windows Subsystem for Linux.")

if TYPE_CHECKING:
    from topdown.common.errors import CheckError, UserError
    from topdown.engine.run import check, run
    from topdown.engine.verify import verify
    from topdown.inputs.reports import randomise
    from topdown.lab.audits.noise import audit_noise
    from topdown.lab.audits.reconstruction import audit_reconstruction
    from topdown.lab.evaluation.evaluate import evaluate
    from topdown.lab.experiments.experiment import experiment
    from topdown.lab.planning.plan import plan
    from topdown.lab.tuning.optimize import optimize
    from topdown.models.fit import fit
    from topdown.publish.export import export
    from topdown.publish.replicate import replicate
    from topdown.publish.tabulate import tabulate
    from topdown.release.spending import ledger
    from topdown.us.pl94 import import_pl94
    from topdown.us.ppmf import import_ppmf
    from topdown.us.synth import synth

__all__ = [
    "CheckError",
    "UserError",
    "audit_noise",
    "audit_reconstruction",
    "check",
    "evaluate",
    "experiment",
    "export",
    "fit",
    "import_pl94",
    "import_ppmf",
    "ledger",
    "optimize",
    "plan",
    "randomise",
    "replicate",
    "run",
    "synth",
    "tabulate",
    "verify",
]

# Each name is imported on first use, so that a worker loads only what its tasks need.
_HOMES = {
    "CheckError": "common.errors",
    "UserError": "common.errors",
    "audit_noise": "lab.audits.noise",
    "audit_reconstruction": "lab.audits.reconstruction",
    "check": "engine.run",
    "evaluate": "lab.evaluation.evaluate",
    "experiment": "lab.experiments.experiment",
    "export": "publish.export",
    "fit": "models.fit",
    "import_pl94": "us.pl94",
    "import_ppmf": "us.ppmf",
    "ledger": "release.spending",
    "optimize": "lab.tuning.optimize",
    "plan": "lab.planning.plan",
    "randomise": "inputs.reports",
    "replicate": "publish.replicate",
    "run": "engine.run",
    "synth": "us.synth",
    "tabulate": "publish.tabulate",
    "verify": "engine.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'topdown' has no attribute {name!r}")
    return getattr(import_module(f"topdown.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
