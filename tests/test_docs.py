"""The first example of a page runs as it is printed."""

import re

import numpy as np
import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{x}.md" for x in ("api", "flex", "pytorch", "quantized", "training")),
    ],
)
def test_the_first_example_runs(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1], names)
    assert names["out"].shape[:2] == (1, 8) and np.isfinite(np.asarray(names["out"])).all()


def test_every_link_has_its_target():
    def prose(page):
        return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
                assert anchor in anchors, (page.name, file)


@pytest.mark.hub
@pytest.mark.sampled(0)
def test_every_example_of_transformers_runs():
    names = {}
    for block in re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.S
    ):
        exec(block, names)
    assert "Paris" in names["tokenizer"].decode(names["tokens"][0])
    assert names["batch"]["position_ids"].eq(0).sum() == 2
    assert all(x.grad.isfinite().all() for x in names["model"].parameters())


def test_the_flex_drop_ins_example_runs(request):
    if not request.config.getoption("full_grid"):
        pytest.skip("it compiles kernels of its own")
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/flex.md").read_text(), re.S)[1], names)
    np.testing.assert_allclose(names["out"][:, :, 0], names["v"][:, :, 0], rtol=1e-6)


def test_every_example_of_the_serving_guide_runs():
    """Each one continues those before it. A block with a bare `*` is a signature."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/decoding.md").read_text(), re.S)
    examples = [block for block in blocks if " *," not in block]
    assert len(examples) > 1
    names = {}
    for example in examples:
        exec(example, names)
        assert np.isfinite(names.pop("out")).all()


@pytest.mark.hub
@pytest.mark.xdist_group("onnx models")
def test_the_onnx_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.S)[1], names)
    np.testing.assert_allclose(names["out"], names["expected"], atol=1e-4)


@pytest.mark.xdist_group("onnx")
def test_the_relax_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/relax.md").read_text(), re.S)[1], names)
    np.testing.assert_allclose(names["out"], names["layer"](names["x"]).detach(), atol=1e-5)


def test_the_example_of_a_module_runs(tmp_path, monkeypatch):
    from tvm_attn.cli.main import main

    monkeypatch.chdir(tmp_path)
    spec = '{"op":"attention","dtype":"float32","head_dim":64,"value_dim":64}'
    assert main(["build", "--spec", spec, "-o", "kernels"]) == 0
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/native.md").read_text(), re.S)[1], names)
    np.testing.assert_allclose(names["out"][:, :, 0], names["v"][:, :, 0], rtol=1e-6)


def test_the_onnx_page_names_only_operators_that_are_imported():
    from tvm_attn.onnx.frontend.node import CONVERTERS

    table = (ROOT / "docs/onnx.md").read_text().split("| Kind | Operators |")[1].split("\n\n")[0]
    known = {name.rpartition(".")[2] for name in CONVERTERS} | {"Constant"}
    assert known > set(re.findall(r"`([A-Z]\w+)`", table)) > {"MatMul"}


@pytest.mark.hub
@pytest.mark.xdist_group("onnx models")
def test_the_examples_of_onnx_runtime_run(tmp_path, monkeypatch):
    from tvm_attn.cli.main import main

    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/onnxruntime.md").read_text(), re.S)
    names = {}
    exec(blocks[0], names)
    assert main(["rewrite", names["path"], "-o", "rewritten"]) == 0
    exec(blocks[1], names)
    np.testing.assert_array_equal(names["session"].run(None, names["feeds"])[0], names["out"])
