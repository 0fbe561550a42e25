"""ppe's factory functions."""
