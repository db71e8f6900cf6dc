"""The release folder. Read in this order:

manifest, parts, measurements       what is stored, and how
reader                              a release, opened
statistics                          how it holds and checks each thing that was drawn
checks                              what `verify` checks
borrowing, determination, ancestry  what a release takes from earlier ones: counts, their gaps and their cost
products                            a folder of several releases, and those that are yet to be made
wording, summary, spending          the guarantee, a release and a ledger, as a reader sees them
outputs                             where other commands may write
"""
