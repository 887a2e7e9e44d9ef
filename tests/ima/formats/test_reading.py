import json
import re
import zipfile
from decimal import Decimal
from pathlib import Path

import jsonschema
import openpyxl
import pytest
import yaml

import jaxopt_ima as ima
from jaxopt_ima.formats.documents import MAX_BYTES
from jaxopt_ima.formats.schema import json_schema
from jaxsweep.errors import InputError

ROOT = Path(__file__).parents[3]
PARTITIONS = [{"name": "p1", "frame": 10, "memory": 20000}, {"name": "p2", "frame": 8.5, "memory": 4096}]
PLAIN = {
    "tasks": [
        {"name": "Kabine Süd", "wcet": 1.5, "memory": 12000, "deadline": 20, "allowed": ["p1", "p2"]},
        {"name": "a<b&c", "wcet": 0.3, "memory": 64, "deadline": 30},
    ],
    "partitions": PARTITIONS,
}
CSV = "name,wcet,memory,deadline,allowed\nKabine Süd,1.5,12000,20,p1;p2\na<b&c,0.3,64,30,\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="system.json", columns=None, **files):
        for stem, text in files.items():
            (tmp_path / f"{stem}.csv").write_bytes(text.encode())
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return ima.load(tmp_path / name, columns)

    return write_and_load


def refusal(call, *arguments, **options):
    with pytest.raises(InputError) as caught:
        call(*arguments, **options)
    return str(caught.value)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_the_example_is_the_papers_system(shared):
    assert ima.example() == ima.load(shared / "ima" / "paper.json")


def test_every_format_gives_the_same_system(load, tmp_path):
    expected = ima.System.model_validate(PLAIN)
    toml = "".join(
        f"[[{table}]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in row.items())
        for table, rows in PLAIN.items()
        for row in rows
    )
    assert load(PLAIN) == load(yaml.safe_dump(PLAIN), "system.YML") == load(toml, "system.toml") == expected
    assert load(expected.model_dump_json()) == expected
    assert load({**PLAIN, "tasks": "tasks.csv"}, tasks=CSV) == expected
    (tmp_path / "Partitions.csv").write_text("name,frame,memory\np1,10,20000\np2,8.5,0x1000")
    assert ima.load(tmp_path) == expected
    tasks = [
        CSV.split("\n")[0].split(","),
        ["Kabine Süd", 1.5, 12000, 20, "p1, p2"],
        ["a<b&c", 0.1 + 0.2, 64, 30],
    ]
    partitions = [list(PARTITIONS[0]), *(list(row.values()) for row in PARTITIONS)]
    workbook(tmp_path / "book.xlsx", Notes=[["draft"]], Tasks=tasks, Partitions=partitions)
    assert ima.load(tmp_path / "book.xlsx") == expected
    assert load({"tasks": "book.xlsx", "partitions": "book.xlsx#Partitions"}) == expected


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n") + ",,,,\r\n",
        CSV.replace(",", "\t").replace("ü", "u\u0308"),
        'sep=;\nName;WCET;Memory;Deadline;Allowed\nKabine Süd;1,5;12 000;20;"p1;p2"\na<b&c;0,3;64;30;-\n',
        CSV.replace("wcet", "wcet (C)"),
        "Tasks, second draft\n\n" + CSV.replace("12000", '"12,000"') + "Total,1.8,12064,,\n",
        "Owner, Task, Execution time, RAM, Deadline, Allowed\n"
        "x, Kabine Süd, 15e-1, 12000.0, 20, p1 p2\ny, a<b&c, .3, 64, 30",
    ],
)
def test_tables_as_people_save_them(load, text):
    assert load({**PLAIN, "tasks": "tasks.csv"}, tasks=text) == load(PLAIN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name,wcet,deadline\na,"1,500",9000', r"tasks.csv row 2 \(a\), wcet: '1,500' is ambiguous"),
        ("name;wcet;deadline\na;1.500;9000", "'1.500' is ambiguous"),
        ("name,wcet,deadline\na,1,5,9", "row 2: more cells than headings"),
        ('name,wcet,deadline,note\na,1,5,"open\nb,1,5,', "a quote is never closed"),
        ("name,wcet,deadline,memroy\na,1,5,3", "'memroy': did you mean 'memory'"),
        ("name,C,deadline\na,1,5", "no column gives wcet; pass --column wcet=HEADING"),
        ("name,wcet,WCET,deadline\na,1,2,5", "both give wcet"),
        ("name,wcet,deadline\na,1,5\nb,1,5\nTotal,3,5", "row 4 .*totals"),
        ("name,wcet (us),deadline (ms)\na,1,5", "set units.time"),
        ("name,wcet (cycles),deadline (ms)\na,1,5", "can't convert deadline from ms to cycles"),
    ],
)
def test_doubtful_tables_are_refused(load, text, message):
    assert re.search(message, refusal(load, {**PLAIN, "tasks": "tasks.csv"}, tasks=text))


def test_own_headings_and_their_units(load, caplog):
    system = {
        "tasks": "tasks.csv",
        "partitions": PARTITIONS,
        "units": {"time": "ms"},
        "columns": {"name": "t"},
    }
    text = "t,C [µs],T,deadline,Owner,Site\n,,s,ms,,\nnav,250µs,0.04,30 ms,x,y"
    system["nodes"] = [{"name": "n", "frame": 20}]
    [task] = load(system, columns={"wcet": "c", "tasks.period": "T"}, tasks=text).tasks
    assert (task.name, task.wcet, task.period, task.deadline) == ("nav", Decimal("0.25"), 40, 30)
    assert [message.split(": ")[1] for message in caplog.messages] == ["ignoring the columns 'Owner', 'Site'"]
    assert "no table has the heading 'Size'" in refusal(load, system, columns={"wcet": "C", "memory": "Size"})


def test_matrix_and_groups_as_tables(load):
    document = {**PLAIN, "delays": "delays.csv", "separate": "separate.csv"}
    groups = "First,Second,Comment\nKabine Süd,a<b&c,noise\np1,p2"
    system = load(document, delays="from/to,p2,p1\np1,45,-\np2,,0.5", separate=groups)
    assert [(row.source, row.to, row.delay) for row in system.delays] == [("p1", "p2", 45), ("p2", "p1", 0.5)]
    assert load(document, delays="P1,Note,P2,Total,\n-,a,45,45,p1\n0.5,b,,0.5,p2").delays == system.delays
    assert system.separate == (("Kabine Süd", "a<b&c"), ("p1", "p2"))
    assert "separate.csv row 1: 'pp1' is not among" in refusal(load, document, separate="pp1,pp2\np1,p2")


def test_workbook_formulas_merged_cells_and_settings(tmp_path):
    path = tmp_path / "book.xlsx"
    tasks = [["name", "wcet", "deadline", "allowed"], ["=1+1", 1, 9, "p"], [7, 2, 9]]
    partitions = [["name", "frame", "cap"], ["p", 5, "=4/5"], ["q", 5, "75%"]]
    book = workbook(path, tasks=tasks, partitions=partitions, units=[["time", "µs"]])
    book["tasks"].merge_cells("D2:D3")
    book.save(path)
    assert "sheet partitions row 2 (p), cap: '=4/5' is not a number" in refusal(ima.load, path)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as saved:
        for name in source.namelist():
            saved.writestr(name, re.sub(rb"4/5</f><v ?(/>|></v>)", b"4/5</f><v>0.8</v>", source.read(name)))
    system = ima.load(tmp_path / "saved.xlsx")
    assert [(task.name, task.allowed) for task in system.tasks] == [("=1+1", ("p",)), ("7", ("p",))]
    assert [row.cap for row in system.partitions] == [Decimal("0.8"), 0.75]
    assert system.units.time == "µs"


def test_yaml_keeps_names_and_numbers_as_written(load):
    text = """
    tasks:
      - &first {name: no, wcet: 1e-3, deadline: 0.10000000000000000001, memory: 0x100, allowed: 007}
      - {<<: *first, name: 1.10, allowed: ~}
    partitions: [{name: 007, frame: 010, memory: 1_000}]
    """
    system = load(text, "system.yaml")
    assert [(task.name, task.allowed, task.memory) for task in system.tasks] == [
        ("no", ("007",), 256),
        ("1.10", None, 256),
    ]
    assert system.tasks[1].deadline == Decimal("0.10000000000000000001")
    assert (system.partitions[0].frame, system.partitions[0].memory) == (10, 1000)


def test_all_faults_are_named_at_once(load, tmp_path):
    tasks = [
        {"name": "nav", "wcet": -1, "deadline": 5},
        {"name": "nav", "wcet": True, "deadline": 5},
        {"name": "log", "wcet": 1, "dedline": 5, "allowed": ["p11"]},
    ]
    lines = refusal(
        load, {"tasks": tasks, "partitions": PARTITIONS, "separate": [["log", "p1"]], "delay": []}
    )
    assert sorted(lines.replace(f"{tmp_path / 'system.json'}: ", "").splitlines()) == [
        "delay: unknown field; did you mean 'delays'?",
        "separate row 1: mixes tasks and partitions",
        "tasks row 1 (nav), wcet: must be more than 0, not -1",
        "tasks row 2 (nav), name: 'nav' is already a name among the tasks",
        "tasks row 2 (nav), wcet: True is not a number",
        "tasks row 3 (log), allowed: 'p11' is not among the partitions; did you mean 'p1'?",
        "tasks row 3 (log), dedline: unknown field; did you mean 'deadline'?",
    ]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([{"period": 5, "release": "late"}], "release: expected 'any' or 'window', not 'late'"),
        ([{"period": 5}, {}], r"row 2 \(t1\), deadline: missing"),
        ([{"period": 5}], "partitions rows 1, 2, period: missing"),
        ([{"deadline": 5, "memory": 1}, {"deadline": 5}], "memory: missing"),
        ([{"deadline": "1e999999"}], "more than 24 digits"),
        ([{"deadline": 5}] * 20_001, "limit of 20,000 tasks"),
        ([], "needs tasks or nodes"),
    ],
)
def test_inconsistent_rows_are_refused(load, tasks, message):
    rows = [{"name": f"t{index}", "wcet": 1, **task} for index, task in enumerate(tasks)]
    assert re.search(message, refusal(load, {"tasks": rows, "partitions": PARTITIONS}))


BAD_FILES = {
    "deep.json": ("[" * 100_000, "nested more than 16"),
    "deep.yaml": ("[" * 100 + "]" * 100, "nested more than 16"),
    "deep.toml": ("a = " + "[" * 20 + "]" * 20, "nested more than 16"),
    "aliases.yaml": (
        "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)),
        "more than 2,000,000 values",
    ),
    "long.json": (" " * (MAX_BYTES + 1), "limit of 16 MB"),
    "twice.json": ('{"tasks": [], "tasks": []}', "'tasks' is given twice"),
    "twice.yaml": ("tasks: []\ntasks: []", "'tasks' is given twice"),
    "broken.yaml": ("tasks: [", "line 2"),
    "newer.json": (json.dumps({**PLAIN, "version": 3}), "not a version that this release reads"),
    "text.xlsx": ("name,wcet", "not a readable xlsx"),
    "old.xls": ("x", "save it as"),
    "alone.csv": (CSV, "one table is not a whole system"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_get_one_line(load, name):
    text, cause = BAD_FILES[name]
    [line] = refusal(load, text, name).splitlines()
    assert name in line
    assert cause in line


def test_the_published_schema_fits_the_files():
    def fields(schema):
        return {name: set(part["properties"]) for name, part in [*schema["$defs"].items(), ("", schema)]}

    published = json.loads((ROOT / "docs" / "system.schema.json").read_text())
    assert fields(published) == fields(json_schema())
    for schema in published, json_schema():
        jsonschema.validate(PLAIN, schema)
        jsonschema.validate(yaml.safe_load((ROOT / "examples" / "drone" / "system.yaml").read_text()), schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({**PLAIN, "nodes": [{"name": "n", "frame": -1}]}, schema)
