"""A partition's kernel, tick by tick. It shares nothing with the analysis."""

import itertools
import math


def usable_ticks(windows, frame, switch=0):
    """For each tick of the major frame, whether tasks can run in it. `windows` are (start, duration)."""
    ticks = [False] * frame
    for start, duration in windows:
        for tick in range(start + switch, start + duration):
            ticks[tick] = True
    return ticks


def openings(windows, frame, period):
    """When the first window opens, in each period from the first on."""
    firsts = [min(start for start, _ in windows if start >= begin) for begin in range(0, frame, period)]
    return (first + rounds * frame for rounds in itertools.count() for first in firsts)


def run(ticks, jobs, start, end):
    """Each job's finish, or None. `jobs` are (release, wcet), the most urgent first."""
    left, finish, ready = [wcet for _, wcet in jobs], [None] * len(jobs), []
    waiting = sorted(range(len(jobs)), key=lambda job: -jobs[job][0])
    for now in range(start, end):
        while waiting and jobs[waiting[-1]][0] <= now:
            ready.append(waiting.pop())
        if ready and ticks[now % len(ticks)]:
            left[job := min(ready)] -= 1
            if not left[job]:
                finish[job] = now + 1
                ready.remove(job)
    return finish


def worst_response(task, others, windows, frame, period, switch=0, span=100):
    """The longest response of `task`, which loses every tie with the `others`, over every start.

    At that start a less urgent task blocks, tasks of no fixed phase arrive, and jobs that jitter could hold
    back until then are released. Tasks are rows of a system file, in whole ticks.
    """
    ticks, rows = usable_ticks(windows, frame, switch), [*others, task]

    def phased(row):
        return row.get("release", "any" if "period" in row else "window") == "window"

    cycle = math.lcm(frame, *(row["period"] for row in rows if phased(row) and "period" in row))
    base = cycle * (60 // cycle + 1)  # far enough from 0 for jobs that arrived before the start
    opens = list(itertools.islice(openings(windows, frame, period), (base + cycle + 2 * span) // period))
    once = any(phased(row) and "period" not in row for row in rows)

    def arrivals(row, start, first):
        if not phased(row):
            return range(start - row.get("jitter", 0), start + span, row.get("period", 10**6))
        times = opens[:: row["period"] // period] if "period" in row else [first]
        times = (time + row.get("offset", 0) for time in times)
        return [time for time in times if start - row.get("jitter", 0) <= time < start + span]

    worst = 0
    for start in range(base, base + cycle):
        for first in [time for time in opens if abs(time - start) <= 30] if once else [None]:
            jobs = [(start, task["blocking"])] if task.get("blocking") else []
            jobs += [(max(time, start), row["wcet"]) for row in rows for time in arrivals(row, start, first)]
            own = arrivals(task, start, first)
            ends = run(ticks, jobs, start, start + span)[len(jobs) - len(own) :]
            worst = max([worst, *(end - time for time, end in zip(own, ends) if end)])
    return worst
