"""Writing and reading checkpoints.

A save goes from `extensions.Checkpoint` to `saver`, which copies the run's state and writes it in
the background. A resume goes to `resuming`, which chooses a checkpoint and has `store` read it.

Both end in one of two forms: `archive` for a file, and `sharded` for a folder of the ranks' parts.
`weights` has the functions with which a script reads a checkpoint outside its run.
"""
