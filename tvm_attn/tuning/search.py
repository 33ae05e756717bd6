"""A schedule's decisions as a MetaSchedule search space, with an XGBoost cost model.

Tile sizes change a flash kernel's structure, which no schedule primitive can. So the space samples
every decision and annotates a plain definition of attention with it, and `build` then makes the
real kernel from the annotations. Records therefore outlive changes to the kernel.
"""

from __future__ import annotations

import random
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tvm
from tvm import s_tir, te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tvm_attn.compiler import records
from tvm_attn.compiler.build import tvm_target
from tvm_attn.schedules.decisions import Decisions
from tvm_attn.schedules.spaces import space_of
from tvm_attn.spec import FLOAT_DTYPES, KernelSpec

BATCH = 8  # trials between two fits of the cost model


def workload(spec: KernelSpec, tokens: int = 1024) -> tvm.IRModule:
    """Returns a plain definition of the kernel, which identifies it in the database."""
    if spec.family == "rows":
        x, bias = (te.placeholder(n, spec.dtype) for n in ((tokens, tokens), (tokens,)))
        out = te.compute(x.shape, lambda a, b: x[a, b] + bias[b], "out")
        return tvm.IRModule({"main": te.create_prim_func([x, bias, out])})
    dtype = spec.dtype if spec.dtype in FLOAT_DTYPES else "float32"
    queries = 1 if spec.family == "decode" else tokens
    q = te.placeholder((queries, spec.head_dim), dtype, "q")
    k = te.placeholder((tokens, spec.head_dim), dtype, "k")
    v = te.placeholder((tokens, spec.value_dim), dtype, "v")
    d, j, n = (te.reduce_axis((0, size)) for size in (spec.head_dim, tokens, tokens))
    scores = te.compute((queries, tokens), lambda a, b: te.sum(q[a, d] * k[b, d], d), "scores")
    total = te.compute((queries,), lambda a: te.sum(te.exp(scores[a, j]), j), "total")
    out = te.compute(
        (queries, spec.value_dim),
        lambda a, c: te.sum(te.exp(scores[a, n]) / total[a] * v[n, c], n),
        "out",
    )
    function = te.create_prim_func([q, k, v, out])
    if spec.family not in ("forward", "decode") or dtype != spec.dtype:
        # The name keeps this kernel's trials apart from those of others with the same definition.
        function = function.with_attr(records.PREFIX + "kernel", records.kernel_key(spec))
    return tvm.IRModule({"main": function})


def annotate(
    sch: s_tir.Schedule, spec: KernelSpec, cpu: str, fixed: Decisions | None = None
) -> None:
    """Annotates the root block with each decision, which is sampled or taken from `fixed`."""
    root = sch.get_sblock("root")
    labels = {"format": records.FORMAT, "kernel": records.kernel_key(spec), "cpu": cpu}
    for name, label in labels.items():
        sch.annotate(root, records.PREFIX + name, label)
    for name, values in space_of(spec.family, spec.target).candidates(spec.target).items():
        choice = values.index(getattr(fixed, name)) if fixed else None
        value = sch.sample_categorical(values, [1 / len(values)] * len(values), decision=choice)
        sch.annotate(root, records.PREFIX + name, value)


def decisions_of(sch: s_tir.Schedule, spec: KernelSpec) -> Decisions:
    notes = sch.mod["main"].body.block.annotations
    space = space_of(spec.family, spec.target)
    return space(*(int(notes[records.PREFIX + name]) for name in space.candidates(spec.target)))


def make_context(spec: KernelSpec, cpu: str, seed: int, is_random: bool) -> ms.TuneContext:
    generator = ms.space_generator.ScheduleFn(
        lambda sch: annotate(sch, spec, cpu),
        sch_rules=[],
        postprocs=[_FitsTier(spec)],
        mutator_probs={_ChangeOneDecision(random.Random(seed)): 1.0},
    )
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=96, init_min_unmeasured=2 * BATCH, genetic_num_iters=2, eps_greedy=0.15
    )
    with _no_stock_intrinsics():
        return ms.TuneContext(
            workload(spec),
            target=tvm_target(spec),
            space_generator=generator,
            search_strategy=ms.search_strategy.ReplayTrace() if is_random else strategy,
            rand_state=seed + 1,
            num_threads=1,
        )


@contextmanager
def _no_stock_intrinsics() -> Iterator[None]:
    """Keeps a context from importing every target's intrinsics, which takes most of a minute."""
    name = "tvm.s_tir.tensor_intrin"
    stand_in = types.ModuleType(name)
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        if sys.modules[name] is stand_in:
            del sys.modules[name]


def make_cost_model(spec: KernelSpec) -> ms.CostModel:
    # The default learning rate diverges on this few samples.
    config = ms.cost_model.xgb_model.XGBConfig(eta=0.02, max_depth=4)
    return ms.cost_model.XGBModel(
        extractor=_Features(spec), config=config, num_warmup_samples=BATCH, num_tuning_cores=1
    )


@derived_object
class _FitsTier(ms.postproc.PyPostproc):
    """Drops the candidates whose decisions do not fit the kernel."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def apply(self, sch: s_tir.Schedule) -> bool:
        return decisions_of(sch, self.spec).fits(self.spec)

    def clone(self) -> _FitsTier:
        return _FitsTier(self.spec)


@derived_object
class _ChangeOneDecision(ms.mutator.PyMutator):
    def __init__(self, generator: random.Random) -> None:
        self.generator = generator

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def apply(self, trace: s_tir.Trace, _: object) -> s_tir.Trace:
        sample = self.generator.choice(
            [inst for inst in trace.insts if inst in trace.decisions and len(inst.attrs[0]) > 1]
        )
        others = [n for n in range(len(sample.attrs[0])) if n != int(trace.decisions[sample])]
        return trace.with_decision(sample, self.generator.choice(others), remove_postproc=True)

    def clone(self) -> _ChangeOneDecision:
        return _ChangeOneDecision(self.generator)


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec

    def extract_from(
        self, context: ms.TuneContext, candidates: list[ms.MeasureCandidate]
    ) -> list[tvm.runtime.Tensor]:
        rows = (decisions_of(one.sch, self.spec).features(self.spec) for one in candidates)
        return [tvm.runtime.tensor(np.array([row], "float32")) for row in rows]
