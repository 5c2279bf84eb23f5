"""Judging many mutants in processes of their own, so that one that kills onnxruntime does not end the run."""

import multiprocessing
import os
import signal
import traceback
from dataclasses import dataclass
from itertools import groupby
from multiprocessing.connection import wait

from tests.mutation.judge import Outcome, judge
from tests.mutation.mutants import export_of

_BATCH = 24  # mutants of one export, which share the work of reading it
_SECONDS = 120  # for one mutant


@dataclass
class _Worker:
    process: multiprocessing.Process
    pending: list[str]
    if_it_dies: Outcome | None = None


def _work(ids, connection):
    for mutant_id in ids:
        signal.alarm(_SECONDS)
        try:
            outcome = judge(mutant_id, lambda outcome: connection.send((False, outcome)))
        except Exception:
            outcome = Outcome(mutant_id, "crashed", detail=traceback.format_exc())
        connection.send((True, outcome))


def _batches(ids):
    """The largest exports come first by name, so that no long batch is left for the end."""
    batches = []
    for _, group in groupby(sorted(ids), export_of):
        members = list(group)
        parts = -(-len(members) // _BATCH)
        batches += [members[part::parts] for part in range(parts)]
    return batches


def judge_all(ids, jobs):
    """Yields the outcomes as they come."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "compiler.pipeline"])
    batches = _batches(ids)
    workers = {}
    while batches or workers:
        while batches and len(workers) < jobs:
            batch = batches.pop(0)
            receiver, sender = context.Pipe(duplex=False)
            workers[receiver] = _Worker(context.Process(target=_work, args=(batch, sender), daemon=True), batch)
            workers[receiver].process.start()
            sender.close()
        for receiver in wait(list(workers)):
            worker = workers[receiver]
            try:
                is_final, outcome = receiver.recv()
            except EOFError:
                workers.pop(receiver).process.join()
                if worker.pending:
                    yield worker.if_it_dies or Outcome(worker.pending[0], "crashed", detail="the process died")
                if worker.pending[1:]:
                    batches.insert(0, worker.pending[1:])
                continue
            worker.if_it_dies = None if is_final else outcome
            if is_final:
                worker.pending.pop(0)
                yield outcome
