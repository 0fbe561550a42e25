"""What a loss is a mean over, which decides how the losses of several batches are joined.

Start with `counter`, which uses the rest. `terms` has the words that they share.

Once for each loss, an `experiment` makes `trials` on some `rows` of a batch. From that `evidence`
comes a `verdict` on how each term is counted, which `knowledge` keeps with the run.

For each batch, a `trace` finds the terms and their divisors, while `watcher` keeps it out of the
model's layers. `weighing` applies the verdict to them. Where a count is needed without a trace,
`formulas` reads it off the batch. On a device, `mirror` gives the divisors that check those.
"""
