"""The long run: `python -m tests.mutation --count 2000`."""

import argparse
import json
import os
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from tests.mutation.judge import FAILURES
from tests.mutation.mutants import draw_ids
from tests.mutation.workers import judge_all


def counts(outcomes):
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    keeping = [outcome for outcome in outcomes if outcome.keeps_meaning]
    return {
        "mutants": len(outcomes),
        "skipped": verdicts["skipped"],
        "changed the original's result": sum(outcome.changed for outcome in outcomes),
        "wrong": verdicts["wrong"],
        "crashed": verdicts["crashed"],
        "missed": verdicts["missed"],
        "fused plain": verdicts["plain"],
        "fused in a slower form": verdicts["slower"],
        "lost a fast route": verdicts["lost"],
        "kept the meaning": len(keeping),
        "kept the meaning and stayed fast": sum(outcome.verdict == "plain" for outcome in keeping),
        "refused an input by a stated requirement": sum(outcome.refused for outcome in outcomes),
        "differed no more than rounding explains": sum(outcome.unstable for outcome in outcomes),
    }


def _save(outcomes, path):
    scratch = path.with_name(f"{path.name}.part")
    scratch.write_text(json.dumps({"counts": counts(outcomes), "mutants": list(map(asdict, outcomes))}), "utf-8")
    scratch.replace(path)


def main():
    parser = argparse.ArgumentParser("python -m tests.mutation", description="Optimize edited exports, and compare.")
    parser.add_argument("--count", type=int, default=200, help="how many mutants to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes to use")
    parser.add_argument("--only", default="", metavar="REGEX", help="draw only ids that match")
    parser.add_argument("--mutant", action="append", metavar="ID", help="judge this mutant alone; may be repeated")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every outcome here, as the run goes")
    arguments = parser.parse_args()
    ids = arguments.mutant or draw_ids(arguments.count, arguments.seed, arguments.only)
    if not ids or arguments.jobs < 1:
        parser.error("no mutant to judge, or no process to judge it")

    outcomes = []
    interval = 0.2 if sys.stderr.isatty() else 20
    for outcome in tqdm(judge_all(ids, arguments.jobs), total=len(ids), unit="mutant", mininterval=interval):
        outcomes.append(outcome)
        if outcome.verdict in FAILURES or arguments.mutant:
            tqdm.write(str(outcome))
            sys.stdout.flush()
        if arguments.json:
            _save(outcomes, arguments.json)
    for name, number in counts(outcomes).items():
        print(f"{number:6}  {name}")
    return int(any(outcome.verdict in FAILURES for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
