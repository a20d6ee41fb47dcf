"""The `wagid` command: one module for each subcommand."""
