"""What a loss is a mean over, which decides how the losses of several batches are joined.

`trace` proposes the terms of a loss and their divisors, and `watcher` keeps it out of the model's
layers. `experiment` runs the loss on parts of a batch, from which `verdict` decides. `counter`
applies the verdict to each batch. `formulas` reads counts off a batch without running the model.
"""
