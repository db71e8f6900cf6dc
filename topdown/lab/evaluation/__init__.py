"""Errors of published tables against the truth. All that is computed here is as confidential as the input."""
