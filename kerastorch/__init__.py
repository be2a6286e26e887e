"""Keras's workflow on any PyTorch module."""

__version__ = "0.1.0"
