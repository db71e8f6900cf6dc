"""From the tables that `reading` gives to checked areas and records. Read it in this order:

grids, geography              the public areas
layout                        the cuts and the split, which are chosen once those are read
cells, doubts, records        the confidential records, from one table
household_files, households   the same from persons joined to their households
reports                       the local model's input
"""
