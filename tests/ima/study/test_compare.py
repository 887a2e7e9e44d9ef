"""The indicators, `compare` and its command."""

import csv
import json

import jax
import moocore
import numpy as np
import pytest
from scipy.stats import wilcoxon

import jaxopt_ima as ima
from jaxopt_ima.reports.comparison import table, write_comparison
from jaxopt_ima.study.indicators import gap, scaled_hypervolume
from jaxopt_ima.study.references import checked_references
from jaxsweep.errors import InputError

SMALL = {"population_size": 8, "generations": 12}


def test_the_hypervolume_equals_moocores():
    draw = np.random.default_rng(0)
    points, valid = draw.integers(0, 14, (20, 9, 2)) * [0.1, 100], draw.random((20, 9)) < 0.6
    valid[0] = False
    expected = [
        moocore.hypervolume(own[kept] / [1, 1000], ref=[1.1, 1.1]) for own, kept in zip(points[1:], valid[1:])
    ]
    np.testing.assert_allclose(
        scaled_hypervolume(points, valid, (0, 0), (1, 1000)), [0, *expected], atol=1e-12
    )


def test_the_gap_by_hand():
    found, reference = [[1.1, 10.5], [2.0, 6.0], [1.0, 1.0]], [[1.0, 10.0], [2.0, 5.0]]
    assert gap(found, [True, True, False], reference) == pytest.approx(0.2)
    assert gap(found, [False] * 3, reference) == np.inf
    assert gap([[0.5, 0.0]], [True], [[0.5, 0.0]]) == 0


@pytest.fixture(scope="module")
def comparison():
    algorithms = {
        "ours <b>": ima.MSQMODE(**SMALL),
        "=brief": ima.MSQMODE(**SMALL | {"generations": 1}, stages=False),
    }
    return ima.compare(jax.random.key(0), ima.example(), algorithms, runs=12, levels=["partitions"])


def test_each_figure_follows_from_the_fronts(comparison):
    level = comparison.levels["partitions"]
    assert [runs.algorithm for runs in level.algorithms[:5]] == [
        "ours <b>",
        "=brief",
        *(f"ours <b> without {part}" for part in ("chaotic start", "Q-learning", "stages")),
    ]
    assert (level.reference_source, len(level.reference)) == ("the proved front", 7)
    for runs in level.algorithms:
        scaled = [(front - level.best) / (level.worst - level.best) for front in runs.fronts]
        expected = [moocore.hypervolume(front, ref=[1.1, 1.1]) if len(front) else 0 for front in scaled]
        np.testing.assert_allclose(runs.hypervolume, expected, atol=1e-12)
        np.testing.assert_allclose(runs.convergence[:, -1], expected, atol=1e-5)
        assert (np.diff(runs.convergence) > -1e-9).all()
    first, brief = level.algorithms[:2]
    assert (first.evaluations, brief.evaluations, brief.verdict) == (96, 8, "+")
    assert brief.p_value == pytest.approx(wilcoxon(first.hypervolume, brief.hypervolume).pvalue)


def test_the_folder_holds_the_table_and_the_plots(comparison, tmp_path):
    write_comparison(comparison, tmp_path)
    level = comparison.levels["partitions"]
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [float(row["mean"]) for row in rows] == [runs.hypervolume.mean() for runs in level.algorithms]
    assert rows[1]["algorithm"] == "'=brief"
    assert len((tmp_path / "runs.csv").read_text().splitlines()) == 1 + 12 * len(rows)
    page = (tmp_path / "comparison.html").read_text()
    assert "ours &lt;b&gt;" in page
    assert page.count("data:image/png") == len(list(tmp_path.glob("*.png"))) == 2


def test_runs_with_nothing_feasible_score_zero():
    document = ima.example().model_dump()
    document["nodes"] = [node | {"memory": 100} for node in document["nodes"]]
    system, algorithm = ima.System.model_validate(document), ima.MSQMODE(**SMALL)
    level = ima.compare(jax.random.key(0), system, algorithm, runs=12, levels=["partitions"]).levels[
        "partitions"
    ]
    assert table(level)[1][1:9] == ["0/12", *["0.0000"] * 4, "", "1", "≈"]


@pytest.mark.parametrize(
    "fronts",
    [{"task": [[1, 2]]}, {"tasks": []}, {"tasks": [[1]]}, {"tasks": [[1, "x"]]}, {"tasks": [[1, -2]]}],
)
def test_a_bad_reference_is_refused(fronts):
    with pytest.raises(InputError, match=r"fronts\.json: .*task"):
        checked_references(fronts, "fronts.json")


def test_the_command(cli, tmp_path):
    (tmp_path / "fronts.json").write_text('{"partitions": [[0.5, 1000]]}')
    options = "--algorithm pps --level partitions --runs 3 --population 8 --generations 10 --json"
    done = cli("jaxopt_ima", "compare", *options.split(), "--reference", tmp_path / "fronts.json")
    assert done.returncode == 0, done.stderr
    (runs,) = json.loads(done.stdout)["partitions"]["algorithms"]
    expected = [
        min(max(first / 0.5, second / 1000) for first, second in front) - 1 for front in runs["fronts"]
    ]
    assert runs["gaps"] == pytest.approx(expected)
