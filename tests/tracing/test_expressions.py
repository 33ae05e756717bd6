"""Traced expressions against NumPy, and the errors for what cannot be traced."""

import math
import operator
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import operands, run_python
from tvm_attn import capture, flex_attention
from tvm_attn.tracing.trace import trace

KEYS, QUERIES = 9, 21
TABLE = np.random.default_rng(0).integers(-40, 40, 11)


def evaluate(functions, dtype="float64", queries=QUERIES):
    """Each `function(score, i, j)`, as `[function, i, j]`. The score is `(i - 7) * (j + 1) / 8`.

    Head h runs function h, and sequence b sees only key b, so the lse is the value.
    """
    q = (
        np.zeros((KEYS, len(functions), queries, 1), dtype)
        + np.arange(queries, dtype=dtype)[:, None]
    )
    k = np.arange(1, KEYS + 1, dtype=dtype).reshape(1, 1, KEYS, 1).repeat(len(functions), 1)

    def score_mod(score, b, h, i, j):
        value = -math.inf
        for n, function in enumerate(functions):
            value = np.where((h == n) & (j == b), function(score, i, j), value)
        return value

    lse = flex_attention(q - 7, k, k, score_mod=score_mod, scale=1 / 8, return_lse=True)[1]
    return lse.transpose(1, 2, 0)


def assert_as_numpy(functions, dtype="float64", tolerance=1e-9, queries=QUERIES):
    i, j = np.indices((queries, KEYS))
    for function, result in zip(functions, evaluate(functions, dtype, queries), strict=True):
        with np.errstate(all="ignore"):
            exact = np.broadcast_to(function((i - 7) * (j + 1) / 8, i, j), i.shape) * 1.0
        exact[exact == np.inf] = np.nan  # as the lse of an infinite logit is
        np.testing.assert_allclose(result, exact, rtol=tolerance, atol=tolerance)


def lookup(index):
    return (TABLE if isinstance(index, np.ndarray) else capture(TABLE))[index % 22 - 11]


def erf(x):
    return np.vectorize(math.erf)(x) if isinstance(x, np.ndarray) else x.erf()


SHARED = operator.add, operator.sub, operator.mul, np.minimum, np.maximum
# For each kind of result: its leaves, then each operation with the kinds of its operands.
LEAVES = {
    "int": [lambda s, i, j: i, lambda s, i, j: j, lambda s, i, j: i - j],
    "float": [lambda s, i, j: s, lambda s, i, j: s * 0.3 + j],
    "bool": [lambda s, i, j: i > j, lambda s, i, j: j % 2 == 0],
}
OPERATIONS = {
    "int": [
        *[(f, "int int") for f in (*SHARED, operator.and_, operator.xor)],
        *[(f, "int") for f in (abs, operator.neg, lookup, lambda x: np.clip(x, -3, 5))],
        *[(lambda x, n=n: x + n, "int") for n in (-7, 3, 2**31, -(2**40))],
        (lambda a, b: a // (b | 1), "int int"),
        (lambda a, b: a % (b | 1), "int int"),
        (lambda x: x.astype(np.int8).astype(int), "int"),
        (np.where, "bool int int"),
    ],
    "float": [
        *[(f, f"float {x}") for f in (*SHARED, operator.truediv) for x in ("int", "float")],
        *[(f, "float") for f in (np.tanh, np.sqrt, np.log, abs, lambda x: np.exp(-abs(x)))],
        (lambda x: np.exp2(np.clip(x, -9, 9)), "int"),
        (np.where, "bool float int"),
    ],
    "bool": [
        *[(f, "int int") for f in (operator.lt, operator.ge, operator.eq, operator.ne)],
        *[(f, "bool bool") for f in (operator.and_, operator.or_, operator.xor)],
        (operator.invert, "bool"),
        (lambda x: x > 0.123, "float"),
    ],
}


def tree(generator, kind, depth):
    """A function of (score, i, j)."""
    if not depth:
        return generator.choice(LEAVES[kind])
    function, kinds = generator.choice(OPERATIONS[kind])
    children = [tree(generator, x, depth - 1) for x in kinds.split()]
    return lambda *leaves: function(*(child(*leaves) for child in children))


@settings(max_examples=8, phases=["generate"])
@given(st.integers())
def test_random_trees_equal_numpy(seed):
    generator = random.Random(seed)
    functions = [tree(generator, kind, 3) for kind in LEAVES]
    assert_as_numpy(functions)
    assert_as_numpy(functions, queries=3)  # the split schedule


def test_float_functions(dtype):
    real = "float64" if dtype == np.float64 else "float32"
    functions = [
        lambda s, i, j: np.exp(s * 3),
        lambda s, i, j: np.exp2(s),
        lambda s, i, j: np.log(s * 1e-40) + np.log(abs(s) + 1),
        lambda s, i, j: np.tanh(s) + np.sqrt(s),
        lambda s, i, j: np.expm1(s * 1e-9) * 1e9 + np.expm1(s * 3) + np.isinf(1 / s),
        lambda s, i, j: np.log1p(s * 1e-9) * 1e9 + np.log1p(s) + np.isfinite(1 / s),
        lambda s, i, j: np.fmod(i - j, 4) + np.fmod(j - i, -3) * 9,
        lambda s, i, j: erf(s / 4) + erf(s * 1e-9) * 1e8,
        lambda s, i, j: np.floor(s) + np.ceil(s) * 3 + np.rint(s) * 9 + s.astype(int),
        lambda s, i, j: (s * 1.0009765625).astype(np.float16),
        lambda s, i, j: (i - j) // -3 + (j - i) % 4 * 9 + (i << j) + (-i >> 1) + i**2,
    ]
    assert_as_numpy(functions, real, 1e-12 if real == "float64" else 5e-5)


def test_what_float32_would_round():
    times = 1.7e9 + 3 * np.arange(QUERIES)

    def lookup(index):
        return (times if isinstance(index, np.ndarray) else capture(times))[index]

    functions = [
        lambda s, i, j: lookup(i) - lookup(j) + (lookup(i) > 1.7e9 + 10) + (lookup(j) - i - 1.7e9),
        lambda s, i, j: 3 ** (i + j) % 1000 + (-1) ** (i * 99) + i**0,
        lambda s, i, j: np.floor(np.log2((1 << i) * 1.0)),
    ]
    assert_as_numpy(functions, "float32", 0)


def test_either_librarys_dtypes():
    for library, is_torch in ((np, True), (torch, False)):

        def mod(s, b, h, i, j, library=library):
            return s + library.finfo(s.dtype).eps + library.iinfo(capture(TABLE).dtype).bits

        assert trace("score_mod", mod, "float32", is_torch).captures == [64, 2**-23]


def test_functions_from_the_c_library():
    functions = [
        lambda s, i, j: s // -0.75 + s % 0.75 + np.fmod(s, -0.75) * 3 + np.tan(s),
        lambda s, i, j: np.sin(s) + np.cos(j) + abs(s) ** 0.3 + np.log1p(i) + 2**j,
    ]
    assert_as_numpy(functions)


def test_torchs_spellings():
    weights = torch.tensor([[0.5, -2.0], [3.0, 4.0]], dtype=torch.bfloat16)
    functions = [
        lambda s, i, j: (
            torch.sigmoid(s) + torch.nn.functional.gelu(s) + s.relu().rsqrt().clamp_max(2)
        ),
        lambda s, i, j: (
            F.softplus(s * 2) + F.softplus(s, beta=2, threshold=5) + F.logsigmoid(s * 50)
        ),
        lambda s, i, j: torch.special.erf(s) + torch.expm1(-s.abs()) + torch.isinf(i) + s.fmod(2),
        lambda s, i, j: torch.div(i - j, 3, rounding_mode="trunc") + (i > j).long() - s.sign(),
        lambda s, i, j: weights[i % 2, -1] * torch.tensor(2) + (torch.tensor(9) - j) // 2,
        lambda s, i, j: s.masked_fill(torch.logical_not(i % 2), 1.5).where(j != 3, j.new_ones(())),
    ]
    i, j = map(torch.from_numpy, np.indices((QUERIES, KEYS)))
    for function, result in zip(functions, evaluate(functions), strict=True):
        exact = function((i - 7) * (j + 1.0).double() / 8, i, j).double()
        np.testing.assert_allclose(result, exact, rtol=1e-9, atol=1e-9)


def test_a_division_by_zero_counts_only_where_it_is_used():
    assert_as_numpy([lambda s, i, j: np.where(j > 0, i // j, 0)])
    with pytest.raises(ValueError, match="score_mod: got an integer division by zero"):
        evaluate([lambda s, i, j: np.where(j > -1, i // j, 0)])


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else 0, r"an `if`.*expected where"),
        (lambda s, b, h, i, j: max(s, 0), "maximum"),
        (lambda s, b, h, i, j: math.exp(s), "`math`"),
        (lambda s, b, h, i, j: TABLE[i], r"tvm_attn.capture\(array\)"),
        (lambda s, b, h, i, j: torch.cumsum(s, 0), "call of cumsum.*compute a tensor beforehand"),
        (lambda s, b, h, i, j: np.arctan(s), "call of arctan"),
        (lambda s, b, h, i, j: s.softmax(0), r"call of \.softmax"),
        (lambda s, b, h, i, j: torch.add(s, s, alpha=2), "form of add"),
        (lambda s, b, h, i, j: s + torch.ones(3), r"shape \(3,\).*index it"),
        (lambda s, b, h, i, j: s + torch.ones(3, 3)[h], "1 indices"),
        (lambda s, b, h, i, j: capture(TABLE)[h, h], "more indices"),
        (lambda s, b, h, i, j: capture(TABLE)[s], "a float as an index"),
        (lambda s, b, h, i, j: s & 1, "float in a bitwise"),
        (lambda s, b, h, i, j: None, "NoneType"),
        (lambda s, b, h, i, j: s * (h in {0, 1}), "needs a plain number"),
        (lambda b, h, i, j: i > j, "takes 4 positional arguments"),
        (3, "expected a function"),
    ],
)
def test_what_cannot_be_traced_is_named(mod, message):
    with pytest.raises(TypeError, match=f"score_mod: .*{message}"):
        flex_attention(*operands(), score_mod=mod)


def test_a_mod_past_the_limits_is_refused():
    def traced(term, count):
        return trace("score_mod", lambda s, *_: sum(term(s) for _ in range(count)), "float32", True)

    assert sum(x.op == "add" for x in traced(lambda s: s, 512).program) == 512
    with pytest.raises(ValueError, match=r"score_mod: got 513 operations.*at most 512"):
        traced(lambda s: s, 513)
    with pytest.raises(ValueError, match="of which 65 index a tensor"):
        traced(lambda s: capture(TABLE)[0], 65)


def test_numbers_are_no_part_of_a_program():
    def program(a, b):
        return trace("score_mod", lambda s, _, h, i, j: s**0.5 * a + b, "float32", False).program

    assert program(2, 2) == program(0.0, -1.5) == program(np.float32(1), 7)


def test_tracing_needs_neither_torch_nor_tvm():
    code = """
        import sys
        from tvm_attn import mods
        from tvm_attn.tracing.trace import trace
        trace("score_mod", mods.alibi(8), "float32", False)
        assert not {"torch", "tvm"} & set(sys.modules)
    """
    run_python(code)
