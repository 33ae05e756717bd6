"""Models that are rewritten ahead of time, on stock ONNX Runtime."""

import json
import subprocess
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tvm
from huggingface_hub import hf_hub_download

import tvm_attn.onnx
import tvm_attn.relax
from tests.onnx.support import Graph, assert_close, stock
from tests.onnx.test_session import FEEDS, layer, saved
from tests.support import D, normal
from tvm_attn.bench.onnx_models import ENCODER
from tvm_attn.cli.main import main
from tvm_attn.relax.backend.output import checked_output
from tvm_attn.runtime.cpu import supported_tiers

pytestmark = pytest.mark.xdist_group("onnx")


def opened(folder, *others):
    options = onnxruntime.SessionOptions()
    for one in (folder, *others):
        options.register_custom_ops_library(str(one / "tvm_attn_ort.so"))
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


def test_the_command_writes_a_folder_that_stands_alone(tmp_path, capsys):
    path = saved(layer(2), tmp_path / "source")
    folder = tmp_path / 'new/it\'s "here"'
    assert main(["rewrite", str(path), "-o", str(folder), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["fused"]) == 1
    for file in path.parent.iterdir():
        file.unlink()
    names = sorted(x.name for x in folder.iterdir())
    assert names == ["model.onnx", "model.onnx.data", "tvm_attn_ort.so"]
    expected = stock(layer(2)).run(None, FEEDS)
    assert_close(opened(folder).run(None, FEEDS), expected)
    assert_close(tvm_attn.onnx.session(folder / "model.onnx").run(None, FEEDS), expected)


def test_two_models_share_their_options(tmp_path):
    models = {tmp_path / "a": layer(), tmp_path / "b": layer(3, is_causal=1)}
    for folder, model in models.items():
        assert len(tvm_attn.onnx.rewrite(model, folder).fused) == 1
    for folders in ([*models], [*models][::-1]):
        assert_close(opened(*folders).run(None, FEEDS), stock(models[folders[0]]).run(None, FEEDS))


def test_fine_tunes_with_one_graph_share_their_options(tmp_path):
    paths = {gain: saved(layer(gain), tmp_path / f"source{gain}") for gain in (1, 2)}
    assert paths[1].read_bytes() == paths[2].read_bytes()
    for gain, path in paths.items():
        tvm_attn.onnx.rewrite(path, tmp_path / str(gain))
    for gain, other in ((1, 2), (2, 1)):
        session = opened(tmp_path / str(gain), tmp_path / str(other))
        assert_close(session.run(None, FEEDS), stock(layer(gain)).run(None, FEEDS))


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tvm_attn_ort.so"])
@pytest.mark.parametrize("beside_a_rewrite", [False, True])
def test_a_file_of_the_users_is_never_replaced(name, beside_a_rewrite, tmp_path):
    path, folder = saved(layer(), tmp_path / "source"), tmp_path / "out"
    folder.mkdir()
    if beside_a_rewrite:
        tvm_attn.onnx.rewrite(path, folder)
    onnx.save(layer(2), folder / name)
    before = {x: x.read_bytes() for x in folder.iterdir()}
    with pytest.raises(ValueError, match="is not as an earlier rewrite left it"):
        tvm_attn.onnx.rewrite(path, folder)
    assert {x: x.read_bytes() for x in folder.iterdir()} == before


def test_a_loaded_model_does_not_replace_its_file(tmp_path):
    path = saved(layer(), tmp_path / "source")
    content = path.read_bytes()
    with pytest.raises(ValueError, match="is not as an earlier rewrite left it"):
        tvm_attn.onnx.rewrite(onnx.load(path), path.parent)
    with pytest.raises(ValueError, match="exists and is no compiled model"):
        tvm_attn.onnx.compile(onnx.load(path), path, "host")
    assert path.read_bytes() == content


def test_compile_replaces_only_its_own_files(tmp_path):
    path = tmp_path / "model.so"
    for content in (b"", Path(__file__).with_name("format_1").joinpath("layer.model").read_bytes()):
        path.write_bytes(content)
        assert checked_output(path, "host").path == path
    path.write_bytes(b"notes")
    with pytest.raises(ValueError, match="exists and is no compiled model"):
        tvm_attn.relax.compile(tvm.IRModule(), path)


def test_an_earlier_rewrite_is_replaced(tmp_path):
    models = saved(layer(1), tmp_path / "a"), layer(2), saved(layer(3), tmp_path / "b")
    for model in models:
        tvm_attn.onnx.rewrite(model, tmp_path / "out")
    assert_close(opened(tmp_path / "out").run(None, FEEDS), stock(layer(3)).run(None, FEEDS))


def test_a_model_without_attention_gets_a_library_too(tmp_path):
    g = Graph()
    report = tvm_attn.onnx.rewrite(g.model(g.Neg(g.input("x", [1, 2, 8, D]))), tmp_path)
    assert report == tvm_attn.onnx.Report()
    assert_close(opened(tmp_path).run(None, FEEDS), [-FEEDS["x"]])


def test_large_weights_are_never_in_memory(tmp_path):
    g = Graph(23)
    x, weight = g.input("x", [1, 2, "L", D]), normal((D, 1 << 17))
    constant = g.Constant(value=onnx.numpy_helper.from_array(weight[::-1], "another name"))
    model = g.model(g.MatMul(g.Attention(x, x, x), weight), g.MatMul(x, constant))
    onnx.save(model, tmp_path / "large.onnx")
    tvm_attn.onnx.rewrite(layer(), tmp_path / "warm")
    tracemalloc.start()
    tvm_attn.onnx.rewrite(tmp_path / "large.onnx", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 2
    assert_close(opened(tmp_path / "out").run(None, FEEDS), stock(model).run(None, FEEDS))


def test_bad_input_writes_nothing(tmp_path):
    path = saved(layer(), tmp_path / "source")
    content = path.read_bytes()
    with pytest.raises(ValueError, match="is the model itself"):
        tvm_attn.onnx.rewrite(path, path.parent)
    with pytest.raises(ValueError, match="which is a file"):
        tvm_attn.onnx.rewrite(path, path)
    with pytest.raises(ValueError, match="target: got 'cuda-sm80'"):
        tvm_attn.onnx.rewrite(path, tmp_path / "out", "cuda-sm80")
    with pytest.raises(ValueError, match="pass the model's path"):
        tvm_attn.onnx.rewrite(content, tmp_path / "out")
    with pytest.raises(ValueError, match="cut off"):
        tvm_attn.onnx.rewrite(layer().SerializeToString()[:5000], tmp_path / "out")
    (path.parent / "weights").write_bytes(b"short")
    with pytest.raises(ValueError, match="weights is missing or cut off"):
        tvm_attn.onnx.rewrite(path, tmp_path / "out")
    assert path.read_bytes() == content and not (tmp_path / "out").exists()


def test_a_library_for_a_higher_tier_says_so(tmp_path, monkeypatch):
    if supported_tiers() == ("generic",):
        pytest.skip("there is no lower tier")
    tvm_attn.onnx.rewrite(layer(), tmp_path, supported_tiers()[-1])
    monkeypatch.setenv("TVM_ATTN_TARGET", "generic")
    with pytest.raises(Exception, match="does not run here; rewrite it with --target x86"):
        opened(tmp_path)


def test_x86_holds_every_tier(tmp_path, monkeypatch, request):
    if not request.config.getoption("full_grid"):
        pytest.skip("it compiles a kernel for each tier")
    tvm_attn.onnx.rewrite(layer(), tmp_path, "x86")
    for tier in supported_tiers():
        monkeypatch.setenv("TVM_ATTN_TARGET", tier)
        assert_close(opened(tmp_path).run(None, FEEDS), stock(layer()).run(None, FEEDS))


@pytest.mark.hub
def test_two_minilms_run_from_c(tmp_path):
    paths = [hf_hub_download(ENCODER[0], f"onnx/{x}.onnx") for x in ("model", "model_quantized")]
    arguments = []
    for n, path in enumerate(paths):
        assert len(tvm_attn.onnx.rewrite(path, tmp_path / str(n)).fused) == 6
        arguments += [tmp_path / f"{n}/tvm_attn_ort.so", tmp_path / f"{n}/model.onnx"]
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    source, program = Path(__file__).with_name("stock_runtime.c"), tmp_path / "program"
    subprocess.run(["cc", source, runtime, f"-Wl,-rpath,{tmp_path}", "-o", program], check=True)
    environment = {"ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [program, *arguments], env=environment, check=True, stdout=subprocess.PIPE
    )
    ids = 1000 + np.arange(40)[None]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    plain, quantized = np.frombuffer(done.stdout, "float32").reshape(2, 1, 40, -1)
    exact, rounded = (stock(x, optimized=True).run(None, feeds)[0] for x in paths)
    assert_close([plain], [exact])
    # Any other order of sums moves some activations to the next level.
    assert np.linalg.norm(quantized - exact) < 1.2 * np.linalg.norm(rounded - exact)
