"""What a run shows to people: messages, notebook output and the masking of secrets."""
