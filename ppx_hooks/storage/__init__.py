"""A run's folder: all access to files goes through here."""
