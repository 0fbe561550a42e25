"""What a loss is a mean over, which decides how the losses of several batches are joined.

`trace` records the calls that make a loss, `terms` reads the record as a sum of means, and
`observer` chooses the cheapest way to see enough.
"""
