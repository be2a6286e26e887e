"""Keras's `keras.models`: `Model` and `load_model`."""

from kerastorch._model import Model

load_model = Model.load

__all__ = ["Model", "load_model"]
