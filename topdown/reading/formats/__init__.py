"""The kinds of file. `text` and `tables` serve them all; `plain`, `spreadsheet` and `typed` read.

A new format is a subclass of `tables.Table`, and one line in `chunks._open`.
"""
