"""What is computed, as TensorIR in scalar, named blocks. No target is named here."""
