"""Attention as a custom operator of ONNX Runtime."""
