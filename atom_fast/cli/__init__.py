"""The `atom-fast` command. Each subcommand is one module here."""
