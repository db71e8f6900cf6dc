"""What a run is charged in its pipeline's ledger."""

from topdown.pipeline.budget import describe
from topdown.pipeline.design import Design
from topdown.privacy import ledger as ledgers
from topdown.release.spending import Charge


def charge(design: Design, run_id: str, name: str, private: bool, dry: bool) -> None:
    """Charge the ledger, if there is one. A `dry` charge only refuses what a real one would."""
    pipeline, budget = design.pipeline, design.budget
    if pipeline.privacy.ledger:
        invariants = describe(pipeline, budget)["invariants"]
        entry = Charge(
            run_id,
            name,
            budget.rho,
            budget.epsilon if budget.pure else None,
            pipeline.privacy.neighbours,
            pipeline.privacy.records_per_person,
            not private and not (pipeline.input and pipeline.input.public),
            [f"{level}: {query}" for level, queries in invariants.items() for query in queries],
        )
        (ledgers.check if dry else ledgers.charge)(pipeline.privacy.ledger, entry)
