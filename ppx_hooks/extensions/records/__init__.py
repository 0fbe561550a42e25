"""The entry that keeps ``run.json`` and ``status.json``, and answers the command."""
