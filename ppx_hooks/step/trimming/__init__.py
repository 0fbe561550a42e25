"""Cut an update into pieces, without the padding and the logits that its loss does not need.

`planner` is the place to start. It reads the batches as `rows`, whose padding `axes` finds, and
asks `grouping` which rows share a pass. `head` leaves out the unscored logits. `checks` tries each
of these on the user's model first, and `restoring` gives readers the outputs of a whole batch.
The planner of training is in `updates`, and those of evaluations are in `evaluation.trimmed`.
"""
