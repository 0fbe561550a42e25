"""``Handler(compile=True)``: the eager update's own code, traced into one graph.

`compiler` chooses a form for each update by what `plan` has recorded. `graph` builds the graphs,
into which `optimizers` and `scalars` bring torch's optimizers, and `accelerators` cuts them in two
for a device. `check` runs each new graph beside the eager code, and `outcome` compares the two.
"""
