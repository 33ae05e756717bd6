"""A schedule's decisions as a MetaSchedule search space, and the search through it.

Tile sizes change a flash kernel's structure, which no schedule primitive can. So the space samples
every decision and annotates a plain definition of attention with it, and `build` then makes the
real kernel from the annotations. Records therefore outlive changes to the kernel.
"""

from __future__ import annotations

import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from tvm_attn.tuning.cost_model import BATCH, CostModel
from tvm_attn.tuning.history import Run, Subject

_POPULATION = 96
_SHORTLIST = 192  # The model chooses among so many of the best points of all generations.
_KNOWN_POINTS = 24  # So many of the population start as the most promising points of any run.
_TEMPERATURE = 0.03  # A point that is slower by this share has 1/e of the offspring.
_FRUITLESS_DRAWS = 16  # After so many draws with no new point, the space counts as used up.
_ANY_NUMBER = 10**9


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


class Search:
    """Proposes points that fit the kernel and have not been `tried`.

    They evolve under a cost model that starts from `runs`. With None for those, they are random.
    """

    def __init__(
        self,
        spec: KernelSpec,
        cpu: str,
        runs: Iterable[Run] | None,
        seed: int,
        tried: Iterable[Decisions],
    ) -> None:
        self._spec = spec
        self._subject = Subject(records.kernel_key(spec), spec.target, cpu)
        self._model = None if runs is None else CostModel(self._subject, runs, seed)
        self._default = records.default_for(spec, cpu)
        self._seed = seed
        self._tried = set(tried)

    def propose(self, count: int, ratios: Mapping[Decisions, float]) -> list[Decisions]:
        """Returns up to `count` points. `ratios` holds the results of those before."""
        if not count:
            return []
        self._seed += 1
        context = _make_context(self._spec, self._seed, is_random=self._model is None)
        if self._model:
            self._model.fit(ratios)
            scores = _Scores(self._spec, self._model)
            ancestors = self._ancestors(self._model, ratios)
            context.pre_tuning(_ANY_NUMBER, _SHORTLIST, database=ancestors, cost_model=scores)
        else:
            context.pre_tuning(_ANY_NUMBER, BATCH)
        found: list[Decisions] = []
        if self._model and not self._has_tried_default(self._model):
            # A model that has learnt from other CPUs alone may never come near this point.
            found.append(self._default)
            self._tried.add(self._default)
        fruitless = 0
        while len(found) < count and fruitless < _FRUITLESS_DRAWS:
            if not (drawn := context.generate_measure_candidates()):
                break
            points = dict.fromkeys(decisions_of(x.sch, self._spec) for x in drawn)
            new = [x for x in points if x not in self._tried]
            wanted = count - len(found)
            new = self._model.choose(new, wanted, self._tried) if self._model else new[:wanted]
            self._tried.update(new)
            found += new
            fruitless = 0 if new else fruitless + 1
        context.post_tuning()
        return found

    def _has_tried_default(self, model: CostModel) -> bool:
        earlier = (run.times for run in model.runs if run.subject == self._subject)
        return any(self._default in points for points in (self._tried, *earlier))

    def _ancestors(self, model: CostModel, own: Iterable[Decisions]) -> ms.Database:
        """Returns the best points of all runs for this kernel, which evolution starts from."""
        spec = self._spec
        space = space_of(spec.family, spec.target)
        known = [self._default, *own, *(x for run in model.runs for x in run.times)]
        points = [x for x in dict.fromkeys(space(**vars(x)) for x in known) if x.fits(spec)]
        database = ms.database.MemoryDatabase()
        stored = database.commit_workload(workload(spec))
        for number in np.argsort(model.predict(points), kind="stable")[:_KNOWN_POINTS]:
            sch = s_tir.Schedule(stored.mod)
            annotate(sch, spec, "", points[number])
            database.commit_tuning_record(ms.database.TuningRecord(sch.trace, stored, [1.0]))
        return database


def _make_context(spec: KernelSpec, seed: int, is_random: bool) -> ms.TuneContext:
    generator = ms.space_generator.ScheduleFn(
        lambda sch: annotate(sch, spec, ""),
        sch_rules=[],
        postprocs=[_FitsTier(spec)],
        mutator_probs={_ChangeOneDecision(random.Random(seed)): 1.0},
    )
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=_POPULATION,
        init_measured_ratio=_KNOWN_POINTS / _POPULATION,
        init_min_unmeasured=2 * BATCH,
        genetic_num_iters=2,
        eps_greedy=0,
    )
    with _no_stock_intrinsics():
        return ms.TuneContext(
            workload(spec),
            target=tvm_target(spec),
            space_generator=generator,
            search_strategy=ms.search_strategy.ReplayTrace() if is_random else strategy,
            rand_state=seed,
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
class _Scores(ms.cost_model.PyCostModel):
    """Gives MetaSchedule the model's predictions as weights, in which larger is better."""

    def __init__(self, spec: KernelSpec, model: CostModel) -> None:
        self.spec = spec
        self.model = model

    def predict(
        self, context: ms.TuneContext, candidates: Sequence[ms.MeasureCandidate]
    ) -> np.ndarray:
        times = self.model.predict([decisions_of(one.sch, self.spec) for one in candidates])
        return np.exp(-times / _TEMPERATURE)
