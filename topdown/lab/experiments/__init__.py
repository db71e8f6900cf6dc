"""Variants of a pipeline, compared over seeded trial runs. Nothing is released, and no ledger is charged.

`experiment` is the command. It reads the `file`, makes `arms` of its variants, runs their `trials`, gathers
the `results` and writes the `report`. `methods` are what topdown is compared with.
"""
