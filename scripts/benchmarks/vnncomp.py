"""`verify_property` on VNN-COMP's instances.

The benchmark case times those in ../shared/verification. To run a category of VNN-COMP 2021 in one process:

    python -m scripts.benchmarks.vnncomp vnncomp2021/benchmarks/acasxu vnncomp2021_results/results_csv

The second folder holds the entrants' answers; the exit status is 1 if ours contradicts their majority.
"""

import argparse
import collections
import csv
import functools
import sys
import time
from pathlib import Path

from jaxattack.driver.properties import verify_property
from scripts import SHARED
from scripts.benchmarks.harness import Row, timed

FOLDER = SHARED / "verification"
WORDS = {"holds": "unsat", "unsat": "unsat", "violated": "sat", "sat": "sat"}


def case_vnnlib():
    with (FOLDER / "answers.csv").open() as file:
        instances = [row for row in csv.DictReader(file) if "ACASXU" in row["onnx"]]
    calls = [functools.partial(verify_property, FOLDER / i["onnx"], FOLDER / i["vnnlib"]) for i in instances]
    first, warm, answers = timed(lambda: [call().result for call in calls])
    right = sum(answer == instance["answer"] for answer, instance in zip(answers, instances))
    work = f"{len(instances)} ACAS Xu instances of VNN-COMP"
    yield Row(work, "verify_property", first, warm, f"{right} decided as in the competition")


def votes(folder):
    """For each pair of file names, how many entrants gave each answer."""
    counts = collections.defaultdict(collections.Counter)
    for path in folder.glob("*.csv"):
        for row in csv.reader(path.read_text().splitlines()):
            if word := WORDS.get(row[4].strip().lower()):
                counts[Path(row[1]).name, Path(row[2]).name][word] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("category", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--time-limit", type=float, help="instead of each instance's own")
    parser.add_argument("--select", type=int, nargs="+", help="rows of the list of instances, from 0")
    options = parser.parse_args()
    (listing,) = options.category.glob("*instances.csv")
    instances, known = list(csv.reader(listing.read_text().split())), votes(options.results)
    tally, began = collections.Counter(), time.monotonic()
    for index in options.select or range(len(instances)):
        network, stated, limit = instances[index]
        network, stated, start = options.category / network, options.category / stated, time.process_time()
        answer = verify_property(network, stated, options.time_limit or float(limit))
        theirs = known[network.name, stated.name]
        tally[answer.result] += 1
        tally["contradicted"] += answer.result in WORDS and theirs[answer.result] < max(
            theirs.values() or [0]
        )
        seconds = f"{answer.seconds:.2f} s, {time.process_time() - start:.2f} s of CPU"
        print(index, network.name, stated.name, answer.result, seconds, answer.subproblems, dict(theirs))
    print(dict(tally), f"in {time.monotonic() - began:.1f} s, {time.process_time():.1f} s of CPU")
    return int(tally["contradicted"] > 0)


if __name__ == "__main__":
    sys.exit(main())
