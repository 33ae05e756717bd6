"""Compiled models: their file, and the loader that runs one with nothing but NumPy."""
