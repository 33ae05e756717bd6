"""Spoils one argument of a good call. `test_c_api.py` runs this under AddressSanitizer."""

import sys

import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.native.c_api import TENSOR, TEXT, Library, Option, describe, good_calls, words

library = Library(sys.argv[1])
FUNCTIONS = sorted(good_calls())
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=400,
    suppress_health_check=list(HealthCheck),
)


def edited(**fields):
    def edit(array):
        tensor = describe(array)
        for name, value in fields.items():
            setattr(tensor, name, value(array) if callable(value) else value)
        return tensor

    return edit


def each_axis(value):
    return lambda array: words([value] * array.ndim)


# No function accepts any of these, whichever tensor it is done to.
SPOILERS = st.one_of(
    st.integers(4, 8).map(lambda n: lambda x: x.reshape((1,) * n + x.shape)),
    st.sampled_from(["int16", "uint64", "complex64"]).map(lambda t: lambda x: x.astype(t)),
    st.integers(7, 255).map(lambda n: edited(code=n)),
    st.integers(0, 255).filter(lambda n: n % 8).map(lambda n: edited(bits=n)),
    st.sampled_from([0, 2, 65535]).map(lambda n: edited(lanes=n)),
    st.sampled_from([-1, 0, 2, 4, 10, 13, 2**31 - 1]).map(lambda n: edited(device_type=n)),
    st.sampled_from([-1, 9, 2**31 - 1, -(2**31)]).map(lambda n: edited(ndim=n)),
    st.sampled_from([-1, -(2**63), 2**57, 2**63 - 1]).map(lambda n: edited(shape=each_axis(n))),
    st.sampled_from([2**57, -(2**63), 2**63 - 1]).map(lambda n: edited(strides=each_axis(n))),
    st.sampled_from([edited(data=None), edited(shape=None)]),
)


def outcome(function, tensors, options, written):
    """Returns the message of a refusal, which has to leave the outputs alone, or None."""
    before = [x.tobytes() for x in written]
    try:
        library.call(function, tensors, options)
    except (TypeError, ValueError) as error:
        assert [x.tobytes() for x in written] == before and str(error)
        return str(error)
    return None


def spoiled(function, choice, spoil):
    tensors, options, written = good_calls()[function]
    places = [*range(len(tensors)), *(x for x in options if isinstance(options[x], np.ndarray))]
    place = places[choice % len(places)]
    holder = options if isinstance(place, str) else tensors
    holder[place] = spoil(holder[place])
    return tensors, options, written


@seeded
@given(st.sampled_from(FUNCTIONS), st.integers(0, 99), SPOILERS)
def a_bad_tensor_gets_a_message(function, choice, spoil):
    assert outcome(function, *spoiled(function, choice, spoil))


@seeded
@given(st.sampled_from(FUNCTIONS), st.integers(0, 99), st.data())
def any_shape_dtype_or_content_stays_inside_its_tensor(function, choice, data):
    def change(array):
        shape = [data.draw(st.sampled_from([n, n, n, 0, 1, n - 1, n + 1])) for n in array.shape]
        dtype = data.draw(st.sampled_from([array.dtype, array.dtype, "f2", "f8", "i1", "i4", "?"]))
        changed = np.resize(array, shape[data.draw(st.sampled_from([0, 0, 0, 1])) :])
        return np.array(changed * data.draw(st.sampled_from([1.0, 1.0, -1.0, 50.0]))).astype(dtype)

    outcome(function, *spoiled(function, choice, change))


@seeded
@given(st.sampled_from(FUNCTIONS), st.integers(0, 99), st.booleans())
def an_output_that_overlaps_gets_a_message(function, choice, overlaps_itself):
    tensors, options, written = good_calls()[function]
    target = written[choice % len(written)]
    spoil = edited(strides=each_axis(0)) if overlaps_itself else edited(data=tensors[0].ctypes.data)
    tensors = [spoil(x) if x is target else x for x in tensors]
    options = {name: spoil(x) if x is target else x for name, x in options.items()}
    assert "overlap" in outcome(function, tensors, options, written)


@seeded
@given(
    st.sampled_from(FUNCTIONS), st.text(max_size=300) | st.sampled_from(["", "causal mask", "ca"])
)
def an_unknown_option_gets_a_message(function, name):
    assume("\0" not in name and name not in ("mask", "lse", "seed", "scale", "align"))
    tensors, options, written = good_calls()[function]
    assert "has no option" in outcome(function, tensors, options | {name: 1}, written)


@seeded
@given(st.sampled_from(FUNCTIONS), st.integers(0, 99), st.integers(0, 6))
def a_bad_option_gets_a_message(function, choice, fault):
    tensors, options, written = good_calls()[function]
    name = [*options, "threads"][choice % (len(options) + 1)]
    options[name] = [
        Option(name.encode(), 99),
        Option(name.encode(), TENSOR),
        Option(name.encode(), TEXT),
        Option(None),
        "other",
        float("nan"),
        np.ones((3, 3, 3), "int16"),
    ][fault]
    assert outcome(function, tensors, options, written)


for function in FUNCTIONS:
    assert outcome(function, *good_calls()[function]) is None
a_bad_tensor_gets_a_message()
any_shape_dtype_or_content_stays_inside_its_tensor()
an_output_that_overlaps_gets_a_message()
an_unknown_option_gets_a_message()
a_bad_option_gets_a_message()
print("all were refused")
