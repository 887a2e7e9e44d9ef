"""Which column of a table gives which field, and which unread columns are too important to ignore."""

import difflib
import itertools
import re
from collections.abc import Iterator, Mapping

from jaxopt_ima.formats.sheets import Cell, Grid
from jaxopt_ima.formats.units import is_unit, split_heading
from jaxopt_ima.spec.system import FIELDS, REQUIRED
from jaxsweep.errors import InputError
from jaxsweep.text import bare

IGNORE = "ignore"  # the key of `columns` that dismisses headings, with commas between them
HEADING_ROWS = 30  # how far down the headings may stand
# Each may also follow its table's own word, as in "task period". Of two present, the earlier is read.
SYNONYMS = {
    "name": ("", "id", "identifier", "process name", "process", "thread name", "thread"),
    "wcet": (
        *("execution", "execution time", "exec time", "computation time", "cpu time"),
        *("worst case execution time", "worst case exec time", "max execution time", "max exec time"),
    ),
    "deadline": ("relative deadline", "rel deadline", "deadline time", "time capacity"),
    "period": ("period time", "cycle time", "minimum inter arrival time", "min inter arrival time"),
    "priority": ("prio", "base priority", "fixed priority", "static priority"),
    "jitter": ("release jitter", "max jitter", "activation jitter"),
    "blocking": ("blocking time", "max blocking", "max blocking time"),
    "offset": ("phase", "release offset", "start offset"),
    "switch": ("switch time", "switch cost", "switch overhead", "partition switch", "partition switch time"),
    "tick": ("tick length", "tick time", "clock tick"),
    "frame": ("major frame", "frame time", "budget", "time budget", "major time frame", "maf"),
    "memory": ("memory size", "ram", "mem", "ram size"),
    "allowed": ("allowed partitions", "allowed nodes", "allowed partition", "allowed node"),
    "from": ("source", "sender"),
    "to": ("destination", "target", "receiver"),
}
# The literature's symbols are not read, since T is a period in one table and a task in the next.
_SYMBOLS = dict(zip("ctdjbop", ("wcet", "period", "deadline", "jitter", "blocking", "offset", "priority")))
_TIMING = re.compile(
    r"deadline|period|wcet|jitter|offset|phas|block|prio|latenc|releas|arriv|budget|frame|exec|freq|interval"
    r"|cycle|duration|delay|respons(?!ib)|overhead|switch|tick(?!et)|time|timing|frist|echeance|échéance"
    r"|\b(rate|hz|due|dl|ddl|start|finish|window|slot)s?\b"
)
_RULE = re.compile(
    r"partition|node|processor|affinity|allow|forbid|separat|segregat|isolat|together|colocat|co locat|exclu"
    r"|conflict|replica|redundan|depend|predecessor|successor|preced|constrain|memory"
    r"|\b(cpu|core|pin|pinned|must|apart|after|before|rule|ram|mem|stack|heap)s?\b"
)
_PROSE = re.compile(
    r"\b(note|comment|remark|description|rationale|date|updated|modified|created|timestamp)s?\b"
)
_NOTHING = ("0", "none", "no", "false", "n/a", "-", "–", "—")


def words(heading: Cell) -> str:
    """A heading in lower case, with single spaces in place of its punctuation."""
    return " ".join(re.findall(r"[^\W_]+", str(heading).casefold())) or str(heading)


def find_headings(grid: Grid, kind: str, columns: Mapping[str, str]) -> tuple[int, dict[int, str]]:
    """The number of the row that names the most fields, and the field in each of its columns.

    `columns` gives the user's heading for a field; an empty one leaves the field out.
    """
    own = {field: heading for field, heading in columns.items() if field != IGNORE}
    fields = [field for field in FIELDS[kind] if columns.get(field) != ""]
    spellings = [(field, text) for field in fields for text in _spellings(kind, field)]

    def match(row: Mapping[int, Cell]) -> dict[int, str]:
        row = {column: cell for column, cell in row.items() if not is_dismissed(str(cell), columns)}
        whole = {column: bare(str(cell)) for column, cell in row.items()}
        stems = {column: bare(split_heading(str(cell))[0]) for column, cell in row.items()}
        # The user's headings first, as typed and then in any case (T and t may differ); ours next.
        wanted: list[tuple[str, str, Mapping[int, Cell]]] = [(key, text, row) for key, text in own.items()]
        wanted += [(field, bare(text), texts) for texts in (whole, stems) for field, text in own.items()]
        wanted += [(field, text, stems) for field, text in spellings]
        found: dict[int, str] = {}
        for field, heading, texts in wanted:
            if heading and field not in found.values():
                found |= {at: field for at, text in texts.items() if text == heading and at not in found}
        return found

    rows = itertools.islice(grid.rows.items(), HEADING_ROWS)
    matches = [(number, match(row)) for number, row in rows]
    return max(matches, key=lambda at: (len(set(at[1].values())), len(grid.rows[at[0]])), default=(0, {}))


def check_headings(
    grid: Grid, kind: str, top: int, fields: dict[int, str], columns: Mapping[str, str]
) -> None:
    """Refuse a field that two columns give, a required one that none gives, and a misspelt one."""
    headings = {column: str(cell) for column, cell in grid.rows.get(top, {}).items()}
    unread = (text for at, text in headings.items() if at not in fields and not is_dismissed(text, columns))
    extra = {words(split_heading(heading)[0]): heading for heading in unread}
    faults = []
    for field in FIELDS[kind]:
        matched = [repr(headings[column]) for column in sorted(fields) if fields[column] == field]
        cutoff = 0.75 if len(field) < 5 else 0.8  # one wrong letter
        near = [
            extra[text] for text in difflib.get_close_matches(field, extra.keys() - {"ticket"}, 1, cutoff)
        ]
        if len(matched) > 1:
            faults.append(f"the columns {' and '.join(matched)} both give {field}; rename one")
        elif not matched and near and columns.get(field) != "" and field != "resources":
            fix = f"rename it or pass --column '{field}={near[0]}'; --column {field}= ignores it"
            faults.append(f"column {near[0]!r}: did you mean {field!r}? If so, {fix}")
        elif not matched and field in REQUIRED[kind]:
            found = ", ".join(repr(text[:40]) for text in itertools.islice(headings.values(), 20))
            faults.append(f"no column gives {field}; pass --column {field}=HEADING (found: {found})")
    if faults:
        raise InputError("\n".join(f"{grid.source}: {fault}" for fault in faults))


def doubtful_columns(
    kind: str, unread: Mapping[str, list[str]], columns: Mapping[str, str], names: set[str]
) -> Iterator[str]:
    """A message for each unread column that looks like timing or a rule, unless the user has dismissed it.

    Args:
        kind: the table, such as "tasks".
        unread: the cells under each heading that gives no field.
        columns: the user's headings, as for `find_headings`.
        names: of the system's tasks, partitions and nodes; a column of them is a rule under any heading.
    """
    for heading, cells in unread.items():
        stem, label = split_heading(heading)
        text = words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", stem))
        cells = [cell for cell in cells if cell.casefold() not in _NOTHING]
        symbol = _SYMBOLS.get(bare(stem).removesuffix("i"))
        meant = [
            key
            for key in FIELDS[kind]
            if key in (symbol, *text.split()) or bare(stem) in _spellings(kind, key)
        ]
        if (
            not cells
            or is_dismissed(heading, columns)
            or "" in map(columns.get, meant)
            or _PROSE.search(text)
        ):
            continue
        labels = (label, *(re.sub(r"^[\d.,]+ ?", "", cell) for cell in cells[:1] if cell[0].isdigit()))
        named = all(
            set(re.split(r"\s*[;,|]\s*", cell)) <= names and not cell.isdecimal() for cell in cells[:20]
        )
        if _TIMING.search(text) or symbol or any(is_unit("time", each) for each in labels):
            looks = "timing"
        elif _RULE.search(text) or named:
            looks = "a rule"
        else:
            continue
        field = next((field for field in meant if field not in ("name", "to", "from")), "FIELD")
        fix = f"map it with --column '{field}={heading}', or dismiss it with --column '{IGNORE}={heading}'"
        yield f"column {heading!r} looks like {looks}, and is not read: {fix}"


def _spellings(kind: str, field: str) -> list[str]:
    texts = (own + text for text in (field, *SYNONYMS.get(field, ())) for own in (kind.removesuffix("s"), ""))
    return [field, *map(bare, filter(None, texts))]


def is_dismissed(heading: str, columns: Mapping[str, str]) -> bool:
    """Whether the user has said that the column is not to be read."""
    listed = columns.get(IGNORE, "")
    spellings = {bare(heading), bare(split_heading(heading)[0])} - {""}
    return bool(listed) and any(
        bare(part) in spellings for part in re.split("[,\n]", listed) + listed.split("\n")
    )
