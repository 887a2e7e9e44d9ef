"""Load a system."""

import json
from decimal import Decimal
from pathlib import Path

from jaxopt_ima.system import System
from jaxsweep.files import StrPath


def load(path: StrPath) -> System:
    return System.model_validate(json.loads(Path(path).read_bytes(), parse_float=Decimal))


def example() -> System:
    """The paper's system: 18 tasks, 7 partitions and 3 nodes."""
    return load(Path(__file__).with_name("data") / "paper.json")
