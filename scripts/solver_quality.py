"""Gaps to the best known fronts after 10 s a level, beside pygmo's, and how `solve` copes with 5% slack.

    python -m scripts.solver_quality [--out FOLDER]

The best known front of a generated system is the union of long runs of every solver, kept in FOLDER.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

import jaxopt_ima as ima
from jaxopt_ima.algorithms import ALGORITHMS
from jaxopt_ima.spec.level import LEVELS
from jaxopt_ima.study.indicators import gap, non_dominated
from jaxsweep.files import write_json
from jaxsweep.ui.terminal import print_table
from scripts import SHARED
from scripts.benchmarks.scheduling_peers import pygmo_nsga2
from scripts.fronts import known_fronts, points

SECONDS, LONG_SECONDS, LONG_GENERATIONS = 10, 60, 3_000
FRESH = {7101: (100, 14, 5), 7102: (400, 12, 3), 7103: (150, 40, 10)}  # seeds that nothing was tuned on
TIGHT = [(40, 8, 3)] * 3 + [(100, 16, 5)] * 4 + [(300, 32, 8)] * 3


def long_runs(system: ima.System, file: Path) -> dict[str, list]:
    if not file.exists():
        solutions = [ima.solve(1, system, time_limit=LONG_SECONDS)] + [
            ima.solve(1, system, name, parameters={"generations": LONG_GENERATIONS})
            for name in ALGORITHMS
            if name != "memetic"
        ]
        found = {
            kind: [point for each in solutions for point in points(getattr(each, kind))] for kind in LEVELS
        }
        write_json(file, {kind: non_dominated(front) for kind, front in found.items()})
    return json.loads(file.read_text())


def gaps(name: str, system: ima.System, known: dict[str, list]) -> list[tuple]:
    """The runs that are judged join the reference too, so that no gap is below 0."""
    rows = []
    for level in ima.solve(0, system, time_limit=SECONDS):
        fronts = points(level), pygmo_nsga2(LEVELS[level.level].build(system), 0, seconds=SECONDS).front()
        fronts = [np.reshape(front, (-1, 2)) for front in fronts]
        best = non_dominated(np.concatenate([known[level.level], *fronts]))
        shares = [f"{gap(front, True, best):.2%}" if len(front) else "nothing feasible" for front in fronts]
        rows.append((name, level.level, level.status, *shares))
        print(*rows[-1], file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("out/fronts"))
    out, rows = parser.parse_args().out, []
    for name in ("medium", "large"):
        rows += gaps(name, ima.load(SHARED / f"ima/{name}.json"), known_fronts(name))
    for seed, shape in FRESH.items():
        system = ima.generate(seed, *shape)
        rows += gaps(" × ".join(map(str, shape)), system, long_runs(system, out / f"{seed}.json"))
    print_table(f"Gaps after {SECONDS} s", ("system", "level", "status", "solve", "pygmo"), rows)
    tight = [ima.generate(7200 + index, *shape, slack=0.05) for index, shape in enumerate(TIGHT)]
    feasible = sum(all(level.front for level in ima.solve(0, system)) for system in tight)
    print(f"With 5% slack and the default budget, {feasible} of {len(tight)} systems get an allocation")


if __name__ == "__main__":
    main()
