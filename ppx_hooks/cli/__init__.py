"""The command ``ppx``. A subcommand imports what it needs when it runs, so all start fast."""
