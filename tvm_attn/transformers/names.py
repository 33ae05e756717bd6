"""The values of `attn_implementation` that this package registers."""

NAME = "tvm_attn"
INT8_NAME = "tvm_attn_int8"
NAMES = (NAME, INT8_NAME)
