"""From batches to an update."""
