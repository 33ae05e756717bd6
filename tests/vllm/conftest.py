"""The tests of the back end and of the engine need vLLM, and run through `scripts/vllm test`."""

import importlib.util
import os

if importlib.util.find_spec("vllm"):
    from tvm_attn.bench.vllm_engine import LOCAL_ENGINE

    os.environ.update(LOCAL_ENGINE)
    os.environ.pop("TVM_ATTN_VLLM", None)
else:
    collect_ignore = ["test_backend.py", "test_engine.py"]
