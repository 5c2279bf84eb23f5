"""What becomes of one mutant."""

import math
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import compiler
import runtime
from tests.mutation.comparison import is_finite, nudged, worst_difference
from tests.mutation.mutants import make_mutant
from tests.mutation.plays import open_on_onnxruntime, perform, plays_for

FAILURES = ("wrong", "crashed", "lost")
REJECTIONS = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)
_FORM_FACTS = ("bias", "rotary", "cache", "selection", "mode", "latent")  # those that decide on a fast route
_WORDING_FACTS = ("rotary_outside", "bias_because", "expanded_because", "form")
_NUDGED_RUNS = 6


@dataclass(frozen=True)
class Outcome:
    """`verdict` is one of:

    - `skipped`: the original rejects every input, or gives NaN.
    - `wrong`: the optimized model gives another result, or fails where the original runs.
    - `crashed`: `optimize` raised something else than a ValueError.
    - `lost`: the edit keeps the meaning, and the export no longer fuses as it did.
    - `missed`, `slower`, `plain`: the results agree, and less is fused, or in a slower form, or all as before.
    """

    id: str
    verdict: str
    edit: str = ""
    detail: str = ""
    keeps_meaning: bool = False
    changed: bool = False  # whether the edit changed the original's result
    refused: bool = False  # whether some input broke a requirement that the log states
    unstable: bool = False  # whether rounding alone explained a difference
    seconds: float = 0.0

    def __str__(self):
        return f"{self.verdict}: {self.id}: {self.edit}: {self.detail}"


def judge(mutant_id, announce=lambda outcome: None):
    """`announce` is given the outcome that stands if the process dies."""
    announce(Outcome(mutant_id, "crashed", detail="the process died while making the mutant"))
    mutant = make_mutant(mutant_id)
    start = time.process_time()
    outcome = Outcome(mutant_id, "skipped", mutant.description)
    announce(replace(outcome, detail="the original kills onnxruntime"))
    trial = _Trial(mutant)
    if not any(trial.wanted):
        return replace(outcome, detail=trial.rejection)
    changed = trial.edit_shows()
    outcome = replace(outcome, changed=changed, keeps_meaning=mutant.keeps_meaning and not changed)
    announce(replace(outcome, verdict="crashed", detail="the process died, or took too long"))
    verdict, detail = _verdict(trial, outcome.keeps_meaning)
    outcome = replace(outcome, verdict=verdict, detail=detail, refused=trial.refused, unstable=trial.unstable)
    return replace(outcome, seconds=round(time.process_time() - start, 2))


def _verdict(trial, keeps_meaning):
    try:
        result = compiler.optimize(trial.mutant.model.SerializeToString())
    except ValueError as error:
        return "lost" if keeps_meaning else "missed", f"optimize refuses it: {error}"
    except Exception as error:
        return "crashed", _with_origin(error)
    if fault := trial.fault(result):
        return "wrong", fault
    before = _fusions(trial.mutant.subject.log)
    after = _fusions(result.log)
    if len(after) < len(before):
        reasons = {entry["reason"] for entry in result.log if entry["status"] in ("missed", "rejected")}
        reasons -= {entry["reason"] for entry in trial.mutant.subject.log}
        return "lost" if keeps_meaning else "missed", "; ".join(sorted(reasons)) or "with no line in the log"
    changes = _changed_facts(before, after)
    detail = ", ".join(f"{name} is {value}" for name, value in changes.items())
    if keeps_meaning and set(changes) - set(_WORDING_FACTS):
        return "lost", detail
    return "slower" if set(changes) & {"op", *_FORM_FACTS} else "plain", detail


def _with_origin(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"


def _fusions(log):
    return [{"op": entry["op"], **entry.get("facts", {})} for entry in log if entry["status"] == "fused"]


def _changed_facts(before, after):
    changes = {}
    for old, new in zip(before, after, strict=False):
        for name, value in new.items():
            both_floats = isinstance(value, float) and isinstance(old.get(name), float)
            if not (math.isclose(value, old[name], rel_tol=1e-6) if both_floats else value == old.get(name)):
                changes[name] = value
    return changes


class _Trial:
    """A mutant's plays, with what it gives before it is optimized."""

    def __init__(self, mutant):
        self.mutant = mutant
        self.rejection = ""
        self.refused = False
        self.unstable = False
        self._signature = mutant.subject.signature
        self._interface = self._signature.interface
        self._plays = plays_for(self._signature, mutant.reach)
        try:
            session = open_on_onnxruntime(mutant.model.SerializeToString())
        except REJECTIONS as error:
            self.rejection = str(error)
            self.wanted = []
        else:
            self.wanted = [self._accepted_calls(session, number) for number in range(len(self._plays))]

    def _perform(self, session, number):
        return perform(session, self._signature, self._plays[number], self.mutant.reach, number)

    def _accepted_calls(self, session, number):
        """The calls of a play before the first that the model rejects or answers with NaN."""
        calls = []
        try:
            for call in self._perform(session, number):
                if call.outputs[self._interface.logits].shape[:2] != call.real.shape:
                    self.rejection = "the logits have another shape"
                    break
                if not is_finite(call, self._interface):
                    self.rejection = "the logits are not finite"
                    break
                calls.append(call)
        except REJECTIONS as error:
            self.rejection = str(error)
        return calls

    def _difference(self, calls, number, nudged_runs=()):
        return worst_difference(calls, self.wanted[number], self._plays[number], self._interface, nudged_runs)

    def edit_shows(self):
        session = open_on_onnxruntime(self.mutant.unedited.SerializeToString())
        return any(self._difference(self._accepted_calls(session, each), each) for each in range(len(self._plays)))

    def fault(self, result):
        """How the optimized model departs from the mutant, if it does."""
        serialized = ir.to_proto(result.model).SerializeToString()
        is_sparse = any(node.op_type == "DynamicSparseAttention" for node in result.model.graph)
        try:
            session = runtime.InferenceSession(serialized, "cpu") if is_sparse else open_on_onnxruntime(serialized)
        except Exception as error:
            return f"it does not load: {_with_origin(error)}"
        for number, play in enumerate(self._plays):
            fault = self._fault_in_play(session, number)
            if fault and self._breaks_requirement(serialized, result.log, number):
                self.refused = True
            elif fault:
                return f"{play}: {fault}"
        return None

    def _calls(self, session, number):
        return [call for _, call in zip(self.wanted[number], self._perform(session, number), strict=False)]

    def _fault_in_play(self, session, number):
        try:
            calls = self._calls(session, number)
        except Exception as error:
            return _with_origin(error)
        if not self._difference(calls, number):
            return None
        dtype = calls[0].outputs[self._interface.logits].dtype
        models = (nudged(self.mutant.model, dtype, seed) for seed in range(_NUDGED_RUNS))
        runs = [self._accepted_calls(open_on_onnxruntime(model.SerializeToString()), number) for model in models]
        difference = self._difference(calls, number, runs)
        self.unstable |= difference is None
        return difference and str(difference)

    def _breaks_requirement(self, serialized, log, number):
        """Whether the `cpu` backend refuses the play, and names the input or the length of a stated requirement."""
        requirements = [requirement for entry in log for requirement in entry.get("requires", ())]
        stated = [str(each[key]) for each in requirements for key in ("input", "length") if key in each]
        try:
            self._calls(runtime.InferenceSession(serialized, "cpu"), number)
        except runtime.FeedError as error:
            return any(word in str(error) for word in stated)
        except Exception:
            return False
        return False
