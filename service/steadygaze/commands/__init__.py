"""The subcommands that need no PyTorch. Each module has `configure(parser)` and `run(arguments)`."""
