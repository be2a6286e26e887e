"""The core. `CONTRIBUTING.md` gives the order in which to read it."""
