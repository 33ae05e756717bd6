"""The loops that are written for single GPU threads."""
