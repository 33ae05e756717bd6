"""The C API, from C, C++ and CMake, and under AddressSanitizer."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tvm_attn.onnx
from tests.native.c_api import Library, Tensor, describe
from tests.native.conftest import build
from tests.onnx.support import Graph
from tests.support import ROOT, assert_same_bits, normal, with_gaps
from tvm_attn.compiler import entry
from tvm_attn.runtime.bundle import Bundle
from tvm_attn.spec import on_x86

pytestmark = pytest.mark.xdist_group("native")
COMPILERS = [("cc", "-std=c99"), ("c++", "-std=c++11", "-xc++")]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def example(name, compiler, bundle, folder, *flags):
    flags += "-Wall", "-Wextra", "-pedantic", "-Werror", "-I", bundle, f"-Wl,-rpath,{bundle}"
    source, library = ROOT / "examples" / name, bundle / "tvm_attn.so"
    run(*compiler, source, "-xnone", library, *flags, "-o", folder / "example")
    return folder / "example"


@pytest.fixture(scope="module")
def for_example(tmp_path_factory):
    kernel = {"op": "attention", "head_dim": 64, "value_dim": 64}
    return build(tmp_path_factory.mktemp("example"), [kernel])


@pytest.mark.parametrize("compiler", COMPILERS, ids=["C", "C++"])
def test_the_example(compiler, for_example, tmp_path):
    assert run(example("attention.c", compiler, for_example, tmp_path), env={}) == "5.00 49.50\n"
    assert "tvm_ffi" not in run("ldd", for_example / "tvm_attn.so")


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_finds_a_bundle(for_example, tmp_path):
    shutil.copy(ROOT / "examples/attention.c", tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(example C)\n"
        "find_package(tvm_attn REQUIRED)\n"
        "add_executable(example attention.c)\ntarget_link_libraries(example tvm_attn::tvm_attn)\n"
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={for_example}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/example", env={}) == "5.00 49.50\n"


@pytest.fixture(scope="module")
def sanitized(kernels, tmp_path_factory):
    """The same bundle with its module built under the sanitizers, and their library."""
    library = run("cc", "-print-file-name=libasan.so").strip()
    if not os.path.isabs(library):
        pytest.skip("this compiler has no AddressSanitizer")
    folder = shutil.copytree(kernels, tmp_path_factory.mktemp("asan") / "kernels")
    listed = [
        (x, y.file, (folder / y.file).read_bytes()) for x, y in Bundle(folder).entries.items()
    ]
    flags = "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    (folder / entry.MODULE).write_bytes(entry.module_files(listed, *flags)[entry.MODULE])
    return folder, library


def test_misuse_gets_a_message_under_address_sanitizer(sanitized):
    folder, library = sanitized
    settings = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = sys.executable, "-m", "tests.native.misuse", folder
    assert run(*command, cwd=ROOT, env=os.environ | settings) == "all were refused\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    g = Graph(opset=23)
    x, ids = g.input("x", ["batch", 2, "tokens", 32]), g.input("ïds", ["tokens"], "int64")
    rows = g.Gather(normal((9, 32)), ids, name="embedding")
    out = g.Attention(g.Add(x, rows), x, x, is_causal=1)
    path = tmp_path_factory.mktemp("model") / "my model.so"
    tvm_attn.onnx.compile(g.model(out, g.Shape(x), rows), path)
    return path


@pytest.mark.parametrize("compiler", COMPILERS, ids=["C", "C++"])
def test_the_example_of_a_model_leaks_nothing(compiler, sanitized, model, tmp_path):
    program = example("model.c", compiler, sanitized[0], tmp_path, "-fsanitize=address")
    lines = run(program, model, env={}).splitlines()
    assert lines[:2] == ["x [-1, 2, -1, 32]", "ïds [-1]"] and len(lines) == 5
    assert lines[2].endswith(" [3, 2, 3, 32] starts with 1.0000")
    assert lines[4].endswith(f" [3, 32] starts with {normal((9, 32))[1, 0]:.4f}")


class Managed(ctypes.Structure):
    _fields_ = (
        ("tensor", Tensor),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
    )


def run_model(folder, path, *inputs):
    library, handle = Library(folder), ctypes.c_void_p()
    library.check(library.code.tvm_attn_open_model(os.fsencode(path), ctypes.byref(handle)))
    described, outputs = [*map(describe, inputs)], (ctypes.POINTER(Managed) * 3)()
    sizes = [ctypes.c_size_t(n) for n in (len(inputs), len(outputs), 0)]
    tensors = (Tensor * len(inputs))(*described)
    status = library.code.tvm_attn_run_model(
        handle, tensors, sizes[0], outputs, sizes[1], None, sizes[2]
    )
    library.code.tvm_attn_close_model(handle)  # The outputs outlive it.
    library.check(status)
    results = []
    for output in outputs:
        x = output[0].tensor
        result = np.empty(x.shape[: x.ndim], "f4" if x.code else "i8")
        ctypes.memmove(result.ctypes.data, x.data, result.nbytes)
        results.append(result)
        output[0].deleter(output)
    return results


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_a_model_gives_the_results_of_python(kernels, model, tokens):
    x, ids = normal((2, 2, tokens, 32)), np.arange(tokens) % 9
    expected = tvm_attn.onnx.load(model).run(None, {"x": x, "ïds": ids})
    for found, wanted in zip(run_model(kernels, model, with_gaps(x), ids), expected, strict=True):
        assert_same_bits(found, wanted)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ([], "inputs: got 1, expected 2"),
        ([np.zeros(3, "i4")], "ïds: got int32, expected int64"),
        ([np.zeros((3, 1), int)], r"ïds: got shape \[3, 1\], expected \[any\]"),
        ([np.zeros(4, int)], "ïds: got 4 along axis 0, but an earlier axis with that name has 3"),
        ([np.array([0, 9, 1])], "embedding.*outside an axis of size 9"),
    ],
)
def test_bad_inputs_of_a_model(kernels, model, rest, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_model(kernels, model, normal((1, 2, 3, 32)), *rest)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:-9], "is not a model .* or is cut off"),
        (lambda x: b"", "is not a model"),
        (lambda x: x[:999] + bytes([x[999] ^ 1]) + x[1000:], "does not match its checksum"),
        (lambda x: x[:-24] + b"\7" + x[-23:], "has format 7"),
    ],
)
def test_a_bad_file_is_not_opened(kernels, model, tmp_path, change, message):
    (tmp_path / "bad.so").write_bytes(change(model.read_bytes()))
    with pytest.raises(ValueError, match=message):
        run_model(kernels, tmp_path / "bad.so")
    with pytest.raises(ValueError, match=r"cannot read .*directory"):
        run_model(kernels, tmp_path)


@pytest.mark.skipif(not on_x86(), reason="the file holds x86 code")
def test_a_model_from_before_the_index_asks_to_be_compiled_again(kernels):
    with pytest.raises(ValueError, match=r"no index.*compile it again"):
        run_model(kernels, Path(ROOT, "tests/onnx/format_1/layer.model"))
