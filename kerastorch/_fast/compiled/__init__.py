"""`jit_compile=True`: the eager step, captured as a graph. Start at `step.py`."""
