"""What a run is charged in its pipeline's ledger."""

from topdown.pipeline.design import Design
from topdown.privacy import ledger
from topdown.release.ancestry import arrears


def run_of(design: Design, run_id: str, name: str, private: bool) -> ledger.Run:
    source = design.pipeline.input
    return ledger.Run(run_id, name, unprotected=not private and not (source and source.public))


def check_ledger(design: Design, run_id: str, name: str, private: bool) -> None:
    """Refuse what the ledger would refuse now. Nothing is written or reserved."""
    if terms := design.pipeline.privacy.ledger_terms:
        ledger.check(terms, ledger.Charge.of(design.budget, run_of(design, run_id, name, private)))
        arrears(design, run_id)
