"""Putting a call together. Only this asks what a model overrides, and adds checks and shortcuts."""
