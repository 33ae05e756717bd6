"""What scripts/gpu-check runs. On the GPU, Python needs NumPy, ml_dtypes and PyTorch."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
STEPS = "tests", "sanitize", "bench", "tune", "profile", "cpu"
