"""Choosing and judging a pipeline: plans, tuning, evaluations, experiments and audits."""
