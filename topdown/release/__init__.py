"""The release folder. Read in this order:

manifest, parts, measurements       what is stored, and how
reader                              a release, opened
statistics                          how it holds and checks each thing that was drawn
checks                              what `verify` checks
borrowing, determination            what a release takes from earlier ones: counts, and their gaps
guarantee, spending                 what it and they cost: its privacy statement, and its ledger's account
products                            a folder of several releases, and those that are yet to be made
summary                             a release, as `run` and `verify` report it
outputs                             where other commands may write
"""
