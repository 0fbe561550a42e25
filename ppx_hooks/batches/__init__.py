"""Batches and outputs of any nesting: taking them apart, measuring, cutting and joining them."""
