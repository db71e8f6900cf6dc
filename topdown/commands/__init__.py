"""One module per command. Each has `configure(parser)` and `execute(args)`, and calls one function."""
