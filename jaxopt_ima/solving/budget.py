"""When to stop: the clock, a count of work, or Ctrl-C."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Iterator

from jaxsweep.interrupts import deferred_interrupt

_GRACE = 0.5  # seconds: enough for a first allocation, and too short to annoy


class BudgetExhausted(Exception):
    """A budget ran out."""


@dataclasses.dataclass
class Budget:
    """Work is in nominal seconds, worked out from sizes, so that it runs out alike on every machine."""

    deadline: float = math.inf  # on `time.monotonic`
    work: float = math.inf
    interrupt: threading.Event = dataclasses.field(default_factory=threading.Event)

    @property
    def timed(self) -> bool:
        return self.deadline < math.inf

    @property
    def seconds(self) -> float:
        """Those that are left."""
        return 0.0 if self.interrupt.is_set() else max(self.deadline - time.monotonic(), 0.0)

    def part(self, share: float = 1.0, *, seconds: float = math.inf, work: float = math.inf) -> "Budget":
        """A budget that ends after `share` of the time that is left, and within `seconds`."""
        return Budget(time.monotonic() + min(share * self.seconds, seconds), work, self.interrupt)

    def restarted(self, seconds: float) -> "Budget":
        """A budget that shares only Ctrl-C with this one."""
        return Budget(time.monotonic() + seconds, math.inf, self.interrupt)

    def with_grace(self) -> "Budget":
        """After Ctrl-C, a moment for a level that has no allocation yet."""
        return Budget(time.monotonic() + _GRACE, self.work) if self.interrupt.is_set() else self

    def spend(self, work: float = 0.0) -> None:
        """Count nominal seconds, and raise BudgetExhausted if work or time has run out."""
        self.work -= work
        if self.work < 0 or not self.seconds:
            raise BudgetExhausted


@contextlib.contextmanager
def interruptible() -> Iterator[Budget]:
    """A budget that the first Ctrl-C ends; a second interrupts as usual. Other handlers are left alone."""
    with deferred_interrupt() as interrupt:
        yield Budget(interrupt=interrupt)
