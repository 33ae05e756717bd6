"""The backward pass on tensor cores."""
