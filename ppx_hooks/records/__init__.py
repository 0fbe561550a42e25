"""What a run's folder says about the run. Nothing here imports torch, which is slow."""
