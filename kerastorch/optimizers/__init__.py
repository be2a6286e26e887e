"""Building optimizers and driving their learning rates. Nothing here is public."""
