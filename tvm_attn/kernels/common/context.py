"""The kernel context: the independent parts that a spec selects, which every loop works with.

The parts emit expressions while the kernel is built, and so cost nothing when it runs.
"""

from __future__ import annotations

from tvm_attn.kernels.common import four_bits
from tvm_attn.kernels.common.band import Band
from tvm_attn.kernels.common.dropout import Draws
from tvm_attn.kernels.common.kv import CachedKV, KVTensor, PlainKV
from tvm_attn.kernels.common.masks import Mask, make_mask
from tvm_attn.kernels.common.scores import make_score
from tvm_attn.kernels.common.tokens import DenseTokens, PackedTokens, Sequence, Tokens
from tvm_attn.kernels.common.tree import TreeMask
from tvm_attn.kernels.flex.blocks import Blocks
from tvm_attn.kernels.flex.mods import make_mod
from tvm_attn.kernels.tir import ir
from tvm_attn.kernels.tir.dtypes import ELEMENTS
from tvm_attn.kernels.tir.ir import Arguments, Buffer, Expr, let
from tvm_attn.kernels.tir.operands import Operand, Status, floats, storable
from tvm_attn.spec import INDICES, KernelSpec


class Context:
    """The context holds the queries, the KV source, the visibility and the score of a kernel.

    With `checks_reads`, a cache is not checked beforehand, but value by value as it is read.
    """

    def __init__(self, spec: KernelSpec, args: Arguments, checks_reads: bool = False) -> None:
        self.spec = spec
        self.args = args
        self.real = spec.real
        self.status = Status(args)
        self.element = ELEMENTS[spec.dtype]
        self.group = let("group", ir.quotient(args.heads, args.kv_heads))

        # The queries and their results. Beside a cache, a call chooses their dtypes.
        self.queries = self._tokens("q_offsets", args.queries)
        q_dtypes = floats(spec.real) if spec.is_cached else (spec.dtype,)
        out_dtypes = storable(spec.real) if spec.is_cached else (spec.dtype,)
        self.q = Operand(args, "q", q_dtypes, spec.head_dim)
        self.out = Operand(args, "out", out_dtypes, spec.value_dim)
        self.out_scale = args.out_scale.astype(spec.real) if spec.is_cached else None
        self.lse = Operand(args, "lse", [spec.real])
        # Results of 16 bits or fewer allow a shorter exponential.
        self.has_short_results = not spec.is_cached and spec.dtype != spec.real
        self.sinks = Operand(args, "sinks", ["float64"])

        # The KV source.
        self.k = KVTensor(args, "k", spec.dtype, spec.head_dim)
        self.v = KVTensor(args, "v", spec.v_dtype, spec.value_dim)
        self.kv: CachedKV | PlainKV
        if spec.is_cached:
            self.kv = CachedKV(args, self.status, checks_reads, spec.is_packed)
        else:
            self.kv = PlainKV(args, self._tokens("k_offsets", args.keys))

        # Visibility, beside each sequence's band.
        self.tree = TreeMask(args, spec.real) if spec.has_tree else None
        self.mask: Mask | None = self.tree or make_mask(args, spec.mask, spec.real)
        self.mask_mod = make_mod(args, "mask", spec.mask_mod, spec.real)
        self.blocks = Blocks(args) if spec.mask_mod and not spec.is_cached else None

        # The score.
        self.score = make_score(args, spec.softcap, spec.real)
        self.score_mod = make_mod(args, "score", spec.score_mod, spec.real)
        self.draws = Draws(args, spec.real, spec.is_cuda) if spec.dropout else None

    def check_offsets(self) -> None:
        self.queries.check()
        self.kv.check_offsets()

    def sequence(self, b: Expr) -> Sequence:
        args = self.args
        queries = self.queries.length(b)
        keys = self.kv.length(b)
        position = let("first_position", self.kv.first_position(b, queries, keys))
        if self.tree:
            band = self.tree.band(position, keys)
        else:
            band = Band.around(position, args.left, args.right, keys)
        return Sequence(
            batch=b,
            queries=queries,
            keys=keys,
            rows=let("rows", queries * self.group),
            first_query=self.queries.first(b),
            first_key=self.kv.first(b),
            first_position=position,
            band=band,
        )

    def query_row(self, start: Expr) -> Buffer:
        """Returns the query at this offset in real numbers, rotated if the keys are."""
        q = self.q
        row = ir.allocate("q_row", (q.width,), self.real)
        q.each_in_row(start, q.width, lambda d, value: ir.assign(row[d], value))
        if self.k.is_four_bits:
            four_bits.rotate(row, ir.allocate("spare", (q.width,), self.real), q.width)
        return row

    def head_and_query(self, kv_head: Expr, row: Expr) -> tuple[Expr, Expr]:
        """The heads that share a KV head alternate along its rows, query by query."""
        query = let("query", ir.quotient(row, self.group))
        return let("head", (kv_head - query) * self.group + row), query

    def key_position(self, sequence: Sequence, key: Expr) -> Expr:
        """This is the index that a mod gets for a key."""
        return self.tree.position(sequence, key) if self.tree else key

    def query_position(self, sequence: Sequence, query: Expr) -> Expr:
        return self.key_position(sequence, sequence.first_position + query)

    def _tokens(self, offsets: str, count: Expr) -> Tokens:
        if not self.spec.is_packed:
            return DenseTokens(self.args.batch, count)
        starts = Operand(self.args, offsets, INDICES)
        return PackedTokens(self.args.batch, count, starts, self.status)
