"""Variants of a pipeline, compared over seeded trial runs. Nothing is released, and no ledger is charged."""
