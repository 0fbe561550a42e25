"""The processes of a run: their topology, their messages, and models wrapped for them."""
