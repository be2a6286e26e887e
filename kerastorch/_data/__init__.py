"""Everything that `fit`, `evaluate` and `predict` accept, turned into batches on the device."""
