import json

import pytest

from tests.support import D
from tvm_attn.cli.main import main

KERNELS = [
    {"op": "attention"},
    {"op": "attention", "mask": "bool"},
    {"op": "attention", "mask": "float32"},
    {"op": "attention", "softcap": True, "dropout": True},
    {"op": "dynamic_attention"},
    {"op": "varlen_attention"},
    {"op": "attention_backward"},
    {"op": "attention_backward", "mask": "float32"},
    {"op": "quantized_attention", "dtype": "uint8"},
    {"op": "quantized_attention", "dtype": "uint8", "mask": "float32"},
    {"op": "decode"},
    {"op": "decode", "mask": "bool"},
    {"op": "decode", "dtype": "int8"},
    {"op": "decode", "dtype": "float16", "mixed": True},
    {"op": "paged_attention"},
    {"op": "paged_attention", "mask": "bool"},
    {"op": "write_cache", "head_dim": 0, "value_dim": 0},
    {"op": "decode", "dtype": "float8_e4m3fn", "value_dtype": "int4"},
]


def build(folder, kernels, *flags):
    specs = (json.dumps({"dtype": "float32", "head_dim": D, "value_dim": D} | x) for x in kernels)
    assert main(["build", "-o", str(folder), *flags, *(f"--spec={x}" for x in specs)]) == 0
    return folder


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    """A bundle for this CPU, in a folder whose name needs quoting."""
    return build(tmp_path_factory.mktemp("native") / "my kernels", KERNELS)
