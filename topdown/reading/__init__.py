"""A user's files, as they are saved, and the keys that describe them. Read it in this order:

fields              the kinds of value that keys take
sources             the `input` and `geography` sections
formats/            bytes to rows of text, for each kind of file
columns, chunks     any table as chunks of columns, which can name a row's place
ids                 columns of areas' ids
trees               the public code trees, which are read with the pipeline
"""
