"""What a loss is a mean over, which decides how the losses of several batches are joined.

Once for each loss:
    `experiment` runs it on some `rows` of a batch, and `verdict` decides from the values how each
    term is counted. `knowledge` keeps that with the run.

For each batch, in `counter`:
    `trace` finds the terms and their divisors, while `watcher` keeps it out of the model's layers.
    `weighing` applies the verdict to them. Where nothing can be traced, `formulas` reads the counts
    off the batch.
"""
