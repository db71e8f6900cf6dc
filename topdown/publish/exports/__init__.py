"""A release as the files that an office publishes.

`wide` and `long` lay out a published table, and `workbook` puts either on `sheets`.
`sdmx` writes every margin, a figure to a row.
`microdata` writes records. `files` names the files and writes their rows. `notes` writes the
dictionary and the methods.
"""
