"""Training: losses, optimizers, resume state, the training loop and `fit`."""
