"""Several fits as one batched network, for `train_together`. Start at `member.py`."""
