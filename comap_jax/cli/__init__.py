"""The `comap` command: argument parsing and gin. Nothing else imports this package."""
