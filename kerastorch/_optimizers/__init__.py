"""Building optimizers and driving their learning rates."""
