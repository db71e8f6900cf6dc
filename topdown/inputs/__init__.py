"""From users' files, as they save them, to checked areas and records. Read it in this order:

formats/                                    bytes to rows of text, for each kind of file
columns, chunks                             any table as chunks of columns, which can name a row's place
ids, grids, smallest, geography             the public areas
layout                                      the cuts and the split, which are chosen once those are read
trees                                       the public code trees, which are read with the pipeline
cells, doubts, records                      the confidential records, from one table
partitions, household_files, households     the same from persons joined to their households
reports                                     the local model's input
"""
