"""Each function builds a host's bfloat16 attention for this CPU, and returns what runs it."""

import json

import numpy as np

import tvm_attn
from tests.support import D, assert_right, operands
from tvm_attn import reference
from tvm_attn.runtime.tensors import numpy_dtype

_BFLOAT16 = numpy_dtype("bfloat16")
_INPUTS = operands(_BFLOAT16, B=1, Hkv=4)


def _check(out):
    assert_right(out, None, reference.attention, *_INPUTS)


def python(folder):
    return lambda: _check(tvm_attn.attention(*_INPUTS))


def _bundle(folder):
    from tvm_attn.cli.main import main

    spec = {"op": "attention", "dtype": "bfloat16", "head_dim": D, "value_dim": D}
    assert main(["build", "-o", folder, "--spec", json.dumps(spec)]) == 0


def bundle(folder):
    from tvm_attn.compiler import cache

    _bundle(folder)
    del cache.kernel_file  # The bundle has to do without the compiler.
    tvm_attn.load(folder)
    return python(folder)


def c_module(folder):
    import tvm

    _bundle(folder)
    module = tvm.runtime.load_module(f"{folder}/tvm_attn.so")

    def run():
        tensors = [tvm.runtime.tensor(x) for x in (*_INPUTS, np.zeros_like(_INPUTS[0]))]
        module["attention"](*tensors)
        _check(tensors[-1].numpy())

    return run


def relax_vm(folder):
    from tvm import relax

    from tests.relax.test_fuse_attention import fused, module_of, runner

    inputs = [np.ascontiguousarray(x.swapaxes(1, 2)) for x in _INPUTS]
    module = module_of(relax.op.nn.attention, *((x.shape, "bfloat16") for x in inputs))
    run = runner(fused(module))
    return lambda: _check(run(*inputs).swapaxes(1, 2))


def paged_cache(folder):
    import tvm
    from tvm.relax.frontend.nn.llm.kv_cache import RopeMode

    from tests.relax.paged_decoder import KV, TARGET, Decoder, module_for
    from tvm_attn.relax import PagedKVCache

    module = module_for(PagedKVCache, rope_mode=RopeMode.NONE, dtype="bfloat16")
    decoder = Decoder(tvm.compile(module, TARGET))
    inputs = operands(_BFLOAT16, B=1, Hkv=KV, L=70, S=70)

    def run():
        decoder.call("kv_state_add_sequence", 0)
        qkv = np.ascontiguousarray(np.concatenate(inputs, 1)[0].swapaxes(0, 1))
        out = decoder.step({0: 70}, qkv)[:1].swapaxes(1, 2)
        assert_right(out, None, reference.attention, *inputs, causal=True)

    return run


def _onnx_model():
    from tests.onnx.support import Graph

    g = Graph(opset=23)
    names = (g.input(name, x.shape, x.dtype) for name, x in zip("qkv", _INPUTS, strict=True))
    return g.model(g.Attention(*names))


def compiled_model(folder):
    import tvm_attn.onnx

    tvm_attn.onnx.compile(_onnx_model(), path := f"{folder}/model.so")
    feeds = dict(zip("qkv", _INPUTS, strict=True))
    return lambda: _check(tvm_attn.onnx.load(path).run(None, feeds)[0])


def onnx_runtime(folder):
    import onnx
    import onnxruntime

    import tvm_attn.onnx

    tvm_attn.onnx.rewrite(model := _onnx_model(), folder)

    def run():
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(f"{folder}/tvm_attn_ort.so")
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        out = np.zeros_like(_INPUTS[0])
        bound = session.io_binding()  # `run` takes no bfloat16.
        kind = onnx.TensorProto.BFLOAT16
        for name, x in zip("qkv", _INPUTS, strict=True):
            bound.bind_input(name, "cpu", 0, kind, x.shape, x.ctypes.data)
        bound.bind_output(model.graph.output[0].name, "cpu", 0, kind, out.shape, out.ctypes.data)
        session.run_with_iobinding(bound)
        _check(out)

    return run
