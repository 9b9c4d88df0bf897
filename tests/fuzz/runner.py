"""Runs one case: a model through a handful of calls."""

import contextlib
import functools
import traceback
from collections import Counter
from typing import NamedTuple

import numpy as np

import unigrad as ug
from tests.fuzz.accuracy import assert_accurate
from tests.fuzz.calls import Draw, draw_forms, unpacked
from tests.fuzz.cases import INPUT, draw_case, spelled
from tests.fuzz.framework import Trait
from tests.fuzz.reference import Reference, Twins
from tests.fuzz.subject import Subject
from unigrad.errors import BatchStatisticsError

CALLS = 4  # For each case.
ROUNDINGS = 6  # Of the float32 loop, to find its error.
BOUND = 1.001  # Times `max_norm`: the most that one sample may add.


class Failure(NamedTuple):
    seed: int
    case: str
    call: str
    error: str
    traceback: str

    def __str__(self):
        return f"seed {self.seed}: {self.case}\n  {self.call}\n  {self.error}"


class Run:
    def __init__(self, framework, seed):
        self.framework, self.seed = framework, seed
        self.case = draw_case(framework, self._rng(0), np.random.default_rng([seed // framework.seeds_per_shape, 6]))
        self.failures, self.counts = [], Counter(cases=1)
        self._doing = "building the model"

    def _rng(self, *purpose):
        """A stream for each purpose, so that a call which fails early changes no other."""
        return np.random.default_rng([self.seed, *purpose])

    @contextlib.contextmanager
    def _recording(self):
        try:
            yield
        except Exception as error:
            message = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
            self.failures.append(Failure(self.seed, str(self.case), self._doing, message, traceback.format_exc()))

    def run(self):
        with self._recording():
            self.subject, twins = Subject(self.framework, self.case, self._rng(1)), Twins(self.framework, self.case)
            self.exact = [Reference(twins, point, "float64") for point in self.subject.points]
            self._rounded = functools.cache(self._round)
            self._check_reference()
            for i, form in enumerate(draw_forms(self.case, CALLS, self._rng(2))):
                self._doing = f"drawing {form.__name__}"
                with self._recording():
                    self._check_form(form, Draw(self.subject, self.exact[0], self._rng(3, i)))
        return self

    def _round(self, batch, draw):
        exact = self.exact[batch]
        return exact.jiggled(self._rng(4, batch, draw)) if draw else Reference(exact.twins, exact.point, "float32")

    def _check_reference(self):
        """Where differences are reliable, they show a native gradient that is wrong, which unigrad would share."""
        if self.case.data == "normal" and not self.case.has(Trait.SURROGATE):
            self._doing = "checking the native gradient"
            keys = [] if self.case.has(Trait.WRITES) else range(len(self.subject.names))
            direction = Draw(self.subject, self.exact[0], self._rng(5)).direction([INPUT, *keys])
            self.exact[0].check_slope(self.case.size, direction)
            self.counts["native gradients checked"] += 1

    def _check_form(self, form, draw):
        call, model = form(draw), self.subject.model
        options = call.options | {"with_value": draw.pick(False, False, True)}
        if self.case.training:
            options["training"] = True
        prepared = draw.pick(False, False, True)
        doing = f"{call.op.__name__}({spelled(options)}) on {call.samples}" + ", NumPy" * (draw.convert is np.asarray)
        self._doing = doing
        step = ug.prepare(call.op, model, **options) if prepared else functools.partial(call.op, model, **options)
        # A step's second call has other weights and data. On its third it may try another compiler.
        batches = draw.pick((0, 1), (0, 1), (0, 1, 1, 0)) if prepared else (0,)
        call = call._replace(options=options)

        def function(inputs, targets):
            return unpacked(call, step(inputs, targets) if "loss" in options else step(inputs))

        jit = draw.pick(*self.framework.jits)
        if jit and not (prepared or draw.convert is np.asarray or self.case.has(Trait.LOOPS)):
            function, doing = jit(function), f"{doing}, inside jit"
        for i, batch in enumerate(batches):
            self._doing = doing + f", prepared, call {i + 1}" * prepared
            self.counts["calls"] += 1
            self._check_call(call, function, batch, draw.convert)

    def _check_call(self, call, function, batch, convert):
        subject, point = self.subject, self.subject.points[batch]
        subject.load(point)
        data = subject.data(point, call.samples.start, call.samples.stop, convert)
        before = subject.snapshot(data)
        mixes = call.per_sample and self.case.training and self.case.has(Trait.BATCH_STATISTICS)
        try:
            result = function(*data)
        except (BatchStatisticsError, ug.UnsupportedError) as error:
            if not (mixes if isinstance(error, BatchStatisticsError) else self._may_refuse(call)):
                raise
            result = None
            self.counts["refusals"] += 1
        changed = [name for name, now in subject.snapshot(data).items() if now != before[name]]
        assert not changed, f"the call changed the {' and the '.join(changed)}"
        if result is not None:
            assert not mixes, "batch statistics were not refused"
            self._check_result(call, result, batch)

    def _may_refuse(self, call):
        if call.options.get("method") in ("factored", "vmap"):
            return self.case.has(Trait.LOOPS)
        writes_between_uses = self.case.has(Trait.WRITES) and self.case.pairs == "twice"
        second_order = call.op is ug.hvp or call.options.get("mode") == "forward"
        return second_order and (self.case.has(Trait.FIRST_ORDER) or writes_between_uses)

    def _check_result(self, call, result, batch):
        subject = self.subject
        if "value" in result:
            spans = [(i, i + 1) for i in call.samples] if call.per_sample else [(0, call.samples.stop)]
            self._compare(
                subject.read(result["value"]),
                batch,
                lambda ref: {"output": np.concatenate([ref.gradient(*span).output for span in spans])},
            )
        got = subject.read(result["result"])
        if call.op is ug.clipped_grad:
            share = np.sqrt(sum(np.square(own, dtype="float64").sum() for own in got.values()))
            share /= call.options["max_norm"] * len(call.samples)
            assert share <= BOUND, f"a sample adds {share:.6g} times max_norm"
            self.counts["bounds"] += 1
            norms = subject.read(result["norms"])
            self._compare(norms, batch, lambda ref: {"sample_norms": call.sample_norms(ref)})

        def expected(ref):
            own = call.expected(ref)
            return subject.named(own) if isinstance(own, dict) else {"result": own}

        self._compare(got, batch, expected)

    def _compare(self, got, batch, expected):
        rounded = (expected(self._rounded(batch, draw)) for draw in range(ROUNDINGS))
        self.counts["comparisons"] += 1
        if not assert_accurate(got, expected(self.exact[batch]), rounded):
            self.counts["vague comparisons"] += 1
