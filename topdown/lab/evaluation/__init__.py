"""Errors and risk of published tables, against the truth. All of it is as confidential as the input.

Read `comparison`, which sets the two sides beside each other, and `metrics`, which turns them into scores.
`targets`, `areas` and `sums` add further scores. `rebuilding`, `attack` and `risk` are the attacker.
`evaluate` is the command, and `report` presents what it found.
"""
