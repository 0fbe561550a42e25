"""Models and optimizers seen through their wrappers: modes, buffers, devices and states."""
