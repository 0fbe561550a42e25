"""Writing and reading checkpoints.

A save goes from `extensions.Checkpoint` to `saver`, which takes the manager's state, leaves frozen
tensors to `packing`, copies the rest by `staging`, and writes it in the background.

A resume goes from `extensions.Checkpoint.restore` to `resuming`, which chooses a checkpoint, has
`store` read and verify it, and hands it to ``manager.load_state_dict``.

Both end in one of two forms: `archive` for a file, and `sharded` for a folder of the ranks' parts.
`weights` has the functions with which a script reads a checkpoint outside its run.
"""
