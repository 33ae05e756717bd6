"""TVM_ATTN_RECORD where its file cannot be written."""

from tests.support import run_python
from tvm_attn.runtime import recording

CALL = "from tests.support import *; check(*operands()); check(*operands(L=9))"


def test_a_disk_that_fills_up_mid_line_spoils_neither_calls_nor_the_file(tmp_path):
    path = tmp_path / "run.jsonl"
    code = """
        import os, resource
        from tests.support import *
        path = os.environ["TVM_ATTN_RECORD"]
        check(*operands(L=8))
        size, limits = os.path.getsize(path), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 20, limits[1]))
        check(*operands(L=16))
        check(*operands(L=32))
        assert os.path.getsize(path) == size
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        check(*operands(L=32))
    """
    assert run_python(code, TVM_ATTN_RECORD=path)[1].count("misses calls") == 1
    (shapes,) = recording.read(path).values()
    assert [shape.queries for shape in shapes] == [8, 32]


def test_a_disk_that_is_full_from_the_start_fails_no_call():
    assert run_python(CALL, TVM_ATTN_RECORD="/dev/full")[1].count("No space left") == 1


def test_a_path_that_is_wrong_is_refused(tmp_path):
    _, errors = run_python(CALL, succeeds=False, TVM_ATTN_RECORD=tmp_path / "missing/run.jsonl")
    assert "ValueError: TVM_ATTN_RECORD: cannot write" in errors
