"""Margins of error for published figures, by repeating the method with the release as the truth."""
