"""Fixed-priority response-time analysis (Joseph and Pandya), in a partition that gets Q in every P."""

from collections.abc import Sequence
from fractions import Fraction

from jaxopt_ima.spec.level import Level

STEPS_PAST_DEADLINE = 200  # spent on learning how late a task is, once it is known to be late


def response_time(level: Level, task: int, partition: int, higher: Sequence[int]) -> int | None:
    """Worst ticks from release to finish for `task`, below the tasks `higher`; None if they starve it.

    In any span t the partition is sure of ⌊t/P⌋·Q + max(0, t mod P − (P − Q)), so w ticks of work take at
    most w + ⌈w/Q⌉·(P − Q). The result is the least t that covers w = C + Σ ⌈t/Tⱼ⌉·Cⱼ. Past the deadline it
    is a lower bound.
    """
    timing = level.timing
    assert timing is not None
    supply, period = timing.supply[partition], timing.supply_periods[partition]
    own, deadline = timing.wcet[task], timing.deadlines[task]
    above = [(timing.wcet[other], timing.periods[other]) for other in higher]
    # No t below C / (Q/P − Σ Cⱼ/Tⱼ) can do. Starting there spares a nearly full partition a long climb.
    # Rounding the spare rate up, to a multiple of 1 / scale, keeps the start low enough.
    scale = 1 << 256
    spare = -(-supply * scale // period) - sum(wcet * scale // every for wcet, every in above)
    if spare <= len(above) + 1 and sum(Fraction(*other) for other in above) >= Fraction(supply, period):
        return None
    span, steps = max(own * scale // spare, 1), STEPS_PAST_DEADLINE
    while steps:
        work = own - sum(-span // every * wcet for wcet, every in above)
        needed = work - (-work // supply) * (period - supply)
        if needed <= span:
            break
        span = needed
        steps -= span > deadline
    return span
