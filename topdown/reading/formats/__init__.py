"""The kinds of file. `paths`, `text` and `header` serve them all; `plain`, `spreadsheet` and `typed` read.

A new format is a class like `chunks.TableReader`, and one line in `chunks._open`.
"""
