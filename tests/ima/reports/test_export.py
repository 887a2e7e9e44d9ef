"""Windows, as a kernel would read them from the exported files."""

import itertools
import random
from fractions import Fraction
from xml.etree import ElementTree

import pytest
import xmlschema
import yaml

import jaxopt_ima as ima
from jaxopt_ima.reports.export import configuration, file_names
from jaxsweep.errors import InputError

NAMES = ["Kabine Süd", 'a<b&c "d"', "=1+1", "a name that is longer than thirty characters"]


def on_one_node(partitions, frame=20, **rest):
    system = {"partitions": partitions, "nodes": [{"name": "n", "frame": frame}], "units": {"time": "ms"}}
    placed = {"partitions": {row["name"]: "n" for row in partitions}}
    placed["tasks"] = {task["name"]: task["allowed"][0] for task in rest.get("tasks", ())}
    return ima.check(ima.System.model_validate(system | rest), placed)


@pytest.fixture
def design():
    partitions = [{"name": name, "frame": 1.25, "period": 10, "memory": 1.5} for name in NAMES]
    return on_one_node(partitions, units={"time": "µs", "memory": "KiB"})


def owners(xml):
    """Which partition runs in each millisecond of the major frame."""
    schedule = ElementTree.fromstring(xml).find("Module_Schedule")
    ticks = [None] * int(Fraction(schedule.get("MajorFrameSeconds")) * 1000)
    for partition in schedule:
        for window in partition:
            start, length = (
                Fraction(window.get(f"Window{part}Seconds")) * 1000 for part in ("Start", "Duration")
            )
            for tick in range(int(start), int(start + length)):
                assert ticks[tick] is None
                ticks[tick] = partition.get("PartitionName")
    return ticks


def simulate(ticks, tasks, offsets, length):
    """Each task's longest time from release to finish, under preemptive fixed priorities."""
    jobs, worst = {task["task"]: [] for task in tasks}, dict.fromkeys(offsets, 0)
    ranked = sorted(tasks, key=lambda task: -task["priority"])
    for now, owner in zip(range(length), itertools.cycle(ticks)):
        for task in tasks:
            if now >= offsets[task["task"]] and (now - offsets[task["task"]]) % task["period"] == 0:
                jobs[task["task"]] += [now] * task["wcet"]
        for name, waiting in jobs.items():
            worst[name] = max(worst[name], now + 1 - waiting[0]) if waiting else worst[name]
        if ready := [task for task in ranked if task["partition"] == owner and jobs[task["task"]]]:
            jobs[ready[0]["task"]].pop(0)
    return worst


def random_design(draws):
    periods = draws.choice([(3, 6, 12), (2, 4, 12), (4, 12, None), (6, None, None), (12, 12, 12)])
    partitions = [
        {"name": f"p{i}", "period": period, "frame": draws.randint(1, (period or 12) // 2)}
        for i, period in enumerate(draws.sample(periods, 3))
    ]
    tasks = [
        {
            "name": f"t{i}",
            "wcet": draws.randint(1, 3),
            "period": period,
            "allowed": [f"p{draws.randrange(3)}"],
        }
        | {"deadline": draws.randint(period // 2, period)}
        for i, period in enumerate(draws.choices(range(8, 60), k=5))
    ]
    if draws.random() < 0.5:
        tasks = [task | {"priority": draws.randrange(4)} for task in tasks]
    return on_one_node(partitions, 12, tasks=tasks)


def test_simulated_windows_meet_every_deadline_that_check_accepts():
    draws, split, full, reached = random.Random(0), 0, 0, 0
    for design in itertools.islice(filter(None, (random_design(draws) for _ in itertools.count())), 60):
        ticks, tasks = owners(configuration(design, "n", aperiodic=True)), design.task_rows()
        for partition in design.system.partitions:
            period = int(partition.period or 12)
            assert all(
                (ticks * 2)[at : at + period].count(partition.name) == partition.frame for at in range(12)
            )
        releases = [dict.fromkeys(design.slack, start) for start in range(12)]
        releases += [{name: draws.randrange(24) for name in design.slack} for _ in range(3)]
        runs = [simulate(ticks, tasks, offsets, 150) for offsets in releases]
        for task in tasks:
            worst = max(run[task["task"]] for run in runs)
            assert 0 < worst <= task["response_time"] <= task["deadline"]
            reached += worst == task["response_time"]
        split += not all(window.period_start for window in design.windows["n"])
        full += None not in ticks
    assert min(split, full) >= 5
    assert reached > 150


def test_xml_passes_the_arinc_653_schema(design, shared):
    schema = xmlschema.XMLSchema(shared / "ima" / "outside" / "arinc653-schema.xsd")
    schema.validate(configuration(design, "n"))
    schema.validate(configuration(on_one_node([{"name": "p", "frame": 1}]), "n"))


def test_xml_keeps_names_and_exact_numbers(design):
    module = ElementTree.fromstring(configuration(design, "n"))
    assert [part.get("PartitionName") for part in module.iter("Partition")] == [
        *NAMES[:3],
        NAMES[3][:28] + "~4",
    ]
    assert {part.get("SizeBytes") for part in module.iter("Memory_Requirements")} == {"1536"}
    assert {part.get("WindowDurationSeconds") for part in module.iter("Window_Schedule")} == {"0.00000125"}


def test_a653rs_linux_gets_whole_windows_or_a_refusal(design):
    loaded = yaml.safe_load(configuration(design, "n", "a653rs-linux"))
    assert loaded["major_frame"] == "20us"
    assert [row["name"] for row in loaded["partitions"]] == NAMES
    assert [row["offset"] for row in loaded["partitions"]] == ["0s", "1250ns", "2500ns", "3750ns"]
    split = on_one_node([{"name": "fast", "frame": 2, "period": 5}, {"name": "slow", "frame": 6}])
    with pytest.raises(InputError, match="slow is split"):
        configuration(split, "n", "a653rs-linux")


def in_one_partition(*tasks, others=(), frame=20):
    rows = [{"name": f"t{index}", "wcet": 0.01, "allowed": ["p"], **task} for index, task in enumerate(tasks)]
    return on_one_node([{"name": "p", "frame": 5, "period": 10}, *others], frame, tasks=rows)


@pytest.mark.parametrize("template", ["arinc653", "a653rs-linux"])
@pytest.mark.parametrize(
    ("task", "cause"),
    [({"period": 35}, "35 is no multiple of 10"), ({"period": 20, "deadline": 30}, "longer than")],
)
def test_what_cannot_be_a_periodic_process_is_refused_until_it_is_called_aperiodic(template, task, cause):
    with pytest.raises(InputError, match=f"CREATE_PROCESS refuses t0 .*{cause}.*--aperiodic"):
        configuration(in_one_partition(task), "n", template)
    allowed = configuration(in_one_partition(task), "n", template, aperiodic=True)
    assert allowed == configuration(in_one_partition(task | {"release": "any"}), "n", template)


def test_a_kernel_has_few_priorities_and_releases_strictly_periodically():
    with pytest.raises(InputError, match="needs 240 priorities"):
        configuration(in_one_partition(*[{"period": 20}] * 240), "n")
    uneven = in_one_partition(
        {"period": 10, "release": "window"}, others=[{"name": "q", "frame": 2, "period": 4}]
    )
    with pytest.raises(InputError, match="windows of p open unevenly"):
        configuration(uneven, "n", aperiodic=True)


def test_a653rs_linux_runs_one_periodic_process_and_a_less_urgent_aperiodic_one():
    assert "skip those" in configuration(
        in_one_partition({"period": 20}, {"deadline": 30}), "n", "a653rs-linux"
    )
    for other, cause in (
        ({"period": 20}, "one periodic process a partition"),
        ({"deadline": 9}, "t1 is more urgent"),
    ):
        with pytest.raises(InputError, match=cause):
            configuration(in_one_partition({"period": 10}, other), "n", "a653rs-linux")


def test_own_templates_and_their_errors(design, tmp_path):
    template = tmp_path / "table.h.j2"
    template.write_text("{% for window in windows[:2] %}{{ window.start }} {% endfor %}")
    assert configuration(design, "n", template) == "0 1.25 "
    assert file_names(["../a", "___A"], template) == {"../a": "___a.h", "___A": "___A_.h"}
    for text in ("\n{{ node.colour }}", "\n{% if %}"):
        template.write_text(text)
        with pytest.raises(InputError, match=r"table\.h\.j2, line 2"):
            configuration(design, "n", template)


def test_export_needs_a_unit_and_a_frame_of_sane_size():
    with pytest.raises(InputError, match="needs the time unit"):
        configuration(on_one_node([{"name": "p", "frame": 1}], units={}), "n")
    with pytest.raises(InputError, match="limit of 100,000 windows"):
        configuration(on_one_node([{"name": "p", "frame": 1, "period": 2}], frame=10**12), "n")
