"""From ONNX to Relax, with every size symbolic or known."""
