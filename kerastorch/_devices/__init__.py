"""The machine: devices, precision, and the workers that share a run."""
