"""The calling convention: a kernel is a tvm-ffi packed function of scalars and pointers.

A call passes its arguments by name, and one that it leaves out is 0 or null. Stored kernels have to
go on running, so an argument is never renamed or removed. A new one goes into `_since`, and has to
mean at 0 what the kernel did without it.
"""

from __future__ import annotations

from typing import NamedTuple

# A bundle holds this number. It rises with each release that adds an argument or mends a kernel.
REVISION = 3
ENTRY_SYMBOL = "__tvm_ffi_main"
SCRATCH_SYMBOL = "tvm_attn_scratch_bytes"
# A CPU kernel and the launcher each have a pointer of this name, which is null unless a call is
# traced. The function gets an event's number, a counter's address and a count.
OBSERVER_SYMBOL = "tvm_attn_observer"
EVENTS = {"launch": 0, "join": 1, "task": 2, "wait": 3, "publish": 4}
# A kernel's status says that it has refused its input, or that a mod has no value for a pair.
REFUSED = 1
FAULTED = 2
# The bits of a block's state say that it shows some pair or hides some. A partial block has both.
SHOWS = 1
HIDES = 2
MOST_POSITIONS = 2**30  # With a mod, the difference of two positions has to fit 32 bits.
UNBOUNDED = 2**60  # As `left` or `right`, this hides nothing and overflows nothing.
SERIAL_WORK = 2**18  # So many multiply-adds take less time than waking another thread.
# Fewer query rows for a KV head take as long as these, since loading K and V then dominates.
FEWEST_ROWS = 16  # in the tiled walk
FEWEST_DECODE_ROWS = 4  # in the few-row loop
FFI_TYPES = {"int64": 1, "float64": 3, "pointer": 4}  # tvm-ffi's code for each kind of parameter
_TYPES = ("float32", "bfloat16", "float16", "float64", "int8", "int32", "int64", "bool", "uint8")
TYPE_CODES = {dtype: code for code, dtype in enumerate((*_TYPES, "float8_e4m3fn"))}
# Backward tasks that add to the same gradient go in a fixed order. This says when a task waits for
# the one before it: before it adds its sums, before each tile, or before it starts.
TAKES_TURNS = {"sums": 0, "tile": 1, "task": 2}
ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


def dlpack_type(dtype: str) -> tuple[int, int]:
    """Returns DLPack's code for the dtype's kind, and its bits."""
    if dtype == "float8_e4m3fn":
        return 10, 8
    kind = dtype.rstrip("0123456789")
    return _DLPACK_CODES[kind], int(dtype.removeprefix(kind) or 8)


class Fix(NamedTuple):
    """A fault that the kernels of a revision no longer have."""

    revision: int
    text: str
    ops: tuple[str, ...]
    is_gpu_only: bool = False


_FORWARD_OPS = ("attention", "varlen_attention", "flex_attention", "decode")
_HIDDEN_VALUES = "a hidden NaN or infinite value has no effect on the result"
FIXES = (
    Fix(2, _HIDDEN_VALUES, (*_FORWARD_OPS, "dynamic_attention")),
    Fix(2, "a huge hidden key costs the other rows no precision", ("dynamic_attention",)),
    Fix(2, "a shared prefix or a shard merges rightly beside huge logits", ("decode",)),
    Fix(2, "a write into a slot that is in use is refused", ("write_cache",)),
    Fix(2, "an int8 scale that a token's heads share is computed", ("write_cache",)),
    Fix(3, f"on a GPU, {_HIDDEN_VALUES}", (*_FORWARD_OPS, "paged_attention"), is_gpu_only=True),
)


class Parameter(NamedTuple):
    name: str
    kind: str  # "pointer", "int64" or "float64"


class Argument(NamedTuple):
    """What a call passes under one name: a number, or a tuple for several parameters."""

    name: str
    parameters: tuple[Parameter, ...]
    since: int = 1  # the first revision that has it
    is_check: bool = False  # It only steers a check, so an older kernel may run without it.


def _scalars(kind: str, names: str) -> list[Argument]:
    return [Argument(name, (Parameter(name, kind),)) for name in names.split()]


def _numbered(stem: str, count: int) -> tuple[Parameter, ...]:
    return tuple(Parameter(f"{stem}{n}", "int64") for n in range(count))


def _strides(**counts: int) -> list[Argument]:
    return [Argument(f"{x}_strides", _numbered(f"{x}_stride", n)) for x, n in counts.items()]


def _tensors(**strides: int) -> list[Argument]:
    """Declares tensors, each with a pointer, a type code and the given number of strides.

    The pointer of an absent tensor is null. Strides count elements, and an axis after them is
    dense.
    """
    arguments = []
    for name, count in strides.items():
        head = Parameter(name, "pointer"), Parameter(f"{name}_type", "int64")
        arguments.append(Argument(name, head + _numbered(f"{name}_stride", count)))
    return arguments


def _since(revision: int, *arguments: Argument, is_check: bool = False) -> list[Argument]:
    return [argument._replace(since=revision, is_check=is_check) for argument in arguments]


def _flat(*arguments: Argument) -> tuple[Parameter, ...]:
    return tuple(parameter for argument in arguments for parameter in argument.parameters)


# Every kernel starts with these. `workspace` holds SCRATCH_SYMBOL bytes for each thread, and
# `shared` is for all of them; both are 64-byte aligned. The caller zeroes `status`. Before it
# writes any result, a kernel may set it to REFUSED, or to minus the `shared_bytes` that it needs.
# It sets FAULTED, at any time, if a mod has no value for a visible pair. In a second word after the
# status, it may limit the threads of its next parallel loop.
COMMON_PARAMETERS = _flat(
    *_scalars("int64", "threads shared_bytes"),
    *_scalars("pointer", "workspace shared status"),
)

# A CUDA kernel starts with these instead, and returns an int64: 0 once it has launched all its work
# on the stream, minus an error of the driver, or the `memory_bytes` that it needs on the device.
# `status` may be null, or a word on the device that several calls share and the caller has zeroed.
# REFUSED and FAULTED also go to `report`, unless that is null.
CUDA_PARAMETERS = _flat(
    *_scalars("int64", "device memory_bytes"),
    *_scalars("pointer", "stream memory status report"),
)
ALIGNMENT = 16  # of the rows of q, k, v and their like on CUDA, if it divides their bytes
# `cuda_entry.c` and the CUDA schedules have to agree on these.
WORKERS_PER_MULTIPROCESSOR = 2  # On a GPU, `threads` counts so many for each multiprocessor.
HEADER_BYTES = 256  # The workspace starts with a header, which holds the status and the queue.
MOST_PASSED = 16  # The host may compute so many more arguments for a launch.

# Operands are indexed by sequence, head and token. `sinks` is float64. Packed operands have a first
# stride of 0, and `queries` and `keys` then count all tokens. Position p sees the keys from p -
# left to p + right. If `peak` is given, it gets each row's maximum, and `lse` then gets only the
# log of the row's sum. Dropout keeps a pair if its random int32 reaches the threshold. On a GPU,
# the int64 at `drawn_seed` is added to `seed`, so that each replay of a graph can have its own.
_FORWARD = (
    *_scalars("pointer", "q k v out lse peak mask sinks"),
    *_tensors(q_offsets=1, k_offsets=1),
    *_scalars("int64", "batch heads kv_heads queries keys"),
    *_strides(q=3, k=3, v=3, out=3, lse=2, mask=4),
    *_scalars("int64", "left right bottom_right seed drop_threshold"),
    *_scalars("float64", "keep_gain scale softcap"),
    *_since(3, *_scalars("pointer", "drawn_seed")),
)

# Captures are 64-bit words, in the order of the program: a number's value, or a table's address,
# shape and strides. `blocks` has a state for each sequence, head, query block and key block.
_MODS = (
    *_scalars("pointer", "score_captures mask_captures"),
    *_tensors(blocks=3),
    *_scalars("int64", "query_block key_block"),
)

# `out`, `lse` and `peak` are inputs here. `dlse` and `delta` have the strides of `lse`. The kernel
# adds to `dmask`, and to a dense tensor at each load's address in `table_gradients`, unless 0.
_BACKWARD = (
    *_FORWARD,
    *_MODS,
    *_tensors(dout=3, dq=3, dk=3, dv=3, dmask=4),
    *_scalars("pointer", "dlse delta table_gradients"),
    *_scalars("int64", "shares_batch shares_heads takes_turns"),
)

# `terms` is the width of x and of w.
_LINEAR = (
    *_tensors(x=2, w=2, out=1, bias=0),
    *_scalars("int64", "rows columns terms accumulates"),
)

# `scale` includes those of q and k. `out_factor` is p's scale times v's, over the output's.
_QUANTIZED = (
    *_FORWARD,
    *_scalars("int64", "q_zero k_zero v_zero p_zero out_zero"),
    *_scalars("float64", "p_scale out_factor"),
)

# A cache is indexed by page, head and slot. Without a page table, sequence b's page is b. `keys` is
# the most that a sequence may hold. Of the keys before the new tokens, only the last `left` have to
# be in the cache.
CACHE_ARGUMENTS = (
    *_tensors(k=3, v=3, k_scale=3, v_scale=3, page_table=2, beam_table=2, lengths=1, active=1),
    *_scalars("int64", "batch kv_heads keys pages page_size left"),
)

# `lengths` leaves out the last `appended` keys, and the `later` ones that another cache holds.
# `earlier` and its lse are a result over other keys, to merge with this one. `earlier_peak` has the
# strides of that lse, and `peak` those of `lse`. With `holds_queries`, a sequence is refused if it
# has fewer keys than queries.
_DECODE = (
    *CACHE_ARGUMENTS,
    *_tensors(q=3, out=3, lse=2, mask=4, later=1, earlier=3, earlier_lse=3, sinks=0),
    *_scalars("int64", "heads queries appended partition_size"),
    *_scalars("float64", "scale softcap out_scale"),
    *_MODS,
    *_since(
        2, *_scalars("pointer", "peak earlier_peak"), *_scalars("int64", "right holds_queries")
    ),
)

# The queries are packed, and `queries` counts all of them. A mask is a tree: its third axis is that
# of the packed queries, and its last has `tree_width` new tokens.
_PAGED = (*_DECODE, *_tensors(q_offsets=1), *_scalars("int64", "tree_width"))

# `tokens` counts all of them. Without `offsets`, each sequence has `length`.
_TOKENS = (*_tensors(offsets=1), *_scalars("int64", "tokens length"))

# `slots` gives each token's place, in place of the tables. A computed scale may be shared by all
# heads. A sequence's last `in_use` tokens must not be overwritten by another sequence, nor, with
# `attends`, by itself. A cache of uint8 holds 4 bits, and its scales have a dense fourth axis.
# `has_new_format` keeps that, float8, and a K and V of two dtypes away from an older kernel.
_WRITE_CACHE = (
    *CACHE_ARGUMENTS,
    *_TOKENS,
    *_tensors(new_k=3, new_v=3, counts=1),
    *_scalars("int64", "k_width v_width computes_k_scale computes_v_scale"),
    *_since(2, *_tensors(slots=1), *_scalars("int64", "shares_k_scale shares_v_scale keys_only")),
    *_since(2, *_scalars("int64", "in_use attends"), is_check=True),
    *_since(2, *_scalars("int64", "has_new_format")),
)

# Here strides and widths count bytes. A tensor that is absent has a width of 0.
COPIED_TENSORS = ("k", "v", "k_scale", "v_scale")
_COPY_SLOTS = (
    *_tensors(**dict.fromkeys(COPIED_TENSORS, 3), source=1, target=1),
    *_scalars("int64", " ".join(f"{name}_width" for name in COPIED_TENSORS)),
    *_scalars("int64", "pairs pages kv_heads page_size"),
)

# A head has one or two `parts`, and each part rotates `pairs` pairs of elements. Part n reads the
# cos and sin tables from the column `n * table_step` on. With `full_width`, they have a column for
# each element and not for each pair. `table_strides` lead to a sequence's own cos and sin.
_ROTARY = (
    *_TOKENS,
    *_tensors(x=3, out=3, x_scale=1, bias=1, active=1, cos=1, sin=1, positions=3),
    *_scalars("int64", "max_positions parts pairs table_step interleaved"),
    *_scalars("int64", "batch heads rotated_heads width"),
    *_since(2, *_strides(table=2), *_scalars("int64", "full_width")),
)

# On a GPU, this one kernel does the work of both for a decoding step, and clears the status itself.
_START_STEP = tuple(dict.fromkeys((*_WRITE_CACHE, *_ROTARY)))

_ACTIVATION = (
    *_tensors(x=1, out=1, x_scale=0, bias=0),
    *_scalars("int64", "rows width activation gated"),
    *_scalars("float64", "out_scale"),
)

# Here strides and `width` count bytes.
_PADDING = (
    *_TOKENS,
    *_tensors(padded=2, packed=1),
    *_scalars("int64", "batch width pads_left restores"),
)

_CONVERT = (
    *_tensors(x=1, out=1),
    *_scalars("int64", "rows width zero"),
    *_scalars("float64", "scale"),
)

_MERGE = (*_tensors(outs=2, lses=2, out=1, lse=0), *_scalars("int64", "parts rows width"))

# These two kernels are for CUDA alone. An upload passes its data as arguments, so no host memory
# has to outlive the call, and a graph can capture it. It raises a `counter`, if it is given one,
# and adds that to the first word.
COPY_AXES = 4
UPLOAD_WORDS = 120
_COPY = (
    *_tensors(x=COPY_AXES, out=COPY_AXES),
    *_scalars("int64", "item_bytes"),
    Argument("sizes", _numbered("size", COPY_AXES)),
)
_UPLOAD = (
    *_scalars("pointer", "out"),
    *_scalars("int64", "count"),
    Argument("words", _numbered("word", UPLOAD_WORDS)),
    *_since(3, *_scalars("pointer", "counter")),
)

ARGUMENTS = {
    "attention": _FORWARD,
    "varlen_attention": _FORWARD,
    "flex_attention": (*_FORWARD, *_MODS, *_scalars("int64", "partition_size")),
    "sort_blocks": (*_scalars("int64", "batch heads queries keys"), *_MODS),
    "attention_backward": _BACKWARD,
    "varlen_attention_backward": _BACKWARD,
    "probabilities": _FORWARD,
    "linear": _LINEAR,
    "dynamic_attention": _FORWARD,
    "quantized_attention": _QUANTIZED,
    "decode": _DECODE,
    "write_cache": _WRITE_CACHE,
    "rotary": _ROTARY,
    "activation": _ACTIVATION,
    "padding": _PADDING,
    "convert": _CONVERT,
    "merge_states": _MERGE,
    "copy": _COPY,
    "upload": _UPLOAD,
    "paged_attention": _PAGED,
    "copy_slots": _COPY_SLOTS,
    "start_step": _START_STEP,
}


def arguments_of(op: str, revision: int = REVISION) -> list[Argument]:
    """Returns the arguments that an operator's kernel of this revision takes."""
    return [argument for argument in ARGUMENTS[op] if argument.since <= revision]


def parameters_of(op: str, revision: int = REVISION) -> tuple[Parameter, ...]:
    """Returns the same arguments as the flat list that the packed function takes."""
    return _flat(*arguments_of(op, revision))


PARAMETERS = {op: parameters_of(op) for op in ARGUMENTS}
