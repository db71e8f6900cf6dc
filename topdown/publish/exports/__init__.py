"""A release as the files that an office publishes.

`wide` lays out a published table with a row for each area, and `workbook` puts such grids on sheets.
`sdmx` writes every margin, a figure to a row.
`microdata` writes records. `files` names the files and writes their rows. `notes` writes the
dictionary and the methods.
"""
