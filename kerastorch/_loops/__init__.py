"""The loops behind `fit`, `evaluate` and `predict`."""
