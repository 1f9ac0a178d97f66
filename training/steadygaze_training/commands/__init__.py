"""The subcommands that need PyTorch. `steadygaze.cli` imports them by name, when they are run."""
