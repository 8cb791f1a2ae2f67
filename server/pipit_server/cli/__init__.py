"""The `pipit` command. Each module adds its own subcommands, and imports heavy things late."""
