"""The commands' own results, which may lie inside a data set and are no part of it."""

from jaxattack.data.listing import Listing
from jaxsweep.results import LEDGER, ResultKind, parse_ledger

_EXAMPLES = "examples/[0-9]*_*_as_[0-9]*.png"
ATTACK_RESULTS = ResultKind(
    "attack",
    ("evaluation.json", "attack.json", "images.csv", "report.html", "curve.png", "map.png", _EXAMPLES),
)
CERTIFICATES = ResultKind("certificates", ("certificates.json", "certificates.csv"))


def without_outputs(listing: Listing) -> Listing:
    """The files that no command wrote. Results from before the ledger are known by their JSON file."""
    written = set()
    for path, entry in listing.items():
        if path.name == LEDGER:
            written |= {path, *(path.parent / name for name in parse_ledger(entry.read()))}
        for kind in (ATTACK_RESULTS, CERTIFICATES) if path.suffix == ".json" else ():
            if path.name in kind.patterns and path.with_name(LEDGER) not in listing:
                beside = [other for other in listing if other.is_relative_to(path.parent)]
                for pattern in kind.patterns:
                    depth = len((path.parent / pattern).parts)
                    written |= {
                        other for other in beside if len(other.parts) == depth and other.match(pattern)
                    }
    return {path: entry for path, entry in listing.items() if path not in written}
