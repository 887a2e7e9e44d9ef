import csv
import html
import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxattack as ja
from jaxattack.driver.subject import prepare
from jaxattack.reports.examples import save_examples
from jaxsweep.errors import InputError

KEY = jax.random.key(0)
NAMES = ("<script>document.title='run'</script>", "=1+1", "$a$")
draws = np.random.default_rng(1)
WEIGHTS = draws.normal(size=(6 * 5 * 3, 3)).astype(np.float32)
WEIGHTS -= WEIGHTS.mean(0)
IMAGES = draws.integers(90, 166, (8, 6, 5, 3), dtype=np.uint8)


def linear(weights, images):
    return images.reshape(len(images), -1) @ weights


SCORES = linear(WEIGHTS.astype(float), IMAGES / 255)
LABELS = np.r_[SCORES.argmax(1)[:-1], SCORES[-1].argmin()]  # the last image is misclassified
MODEL = ja.Model(linear, WEIGHTS, class_names=NAMES, name="<b>model</b>")


def true_distances():
    """To the nearest hyperplane; the images are too grey for the box to matter."""
    leads = SCORES[np.arange(8), LABELS, None] - SCORES
    slopes = np.linalg.norm(WEIGHTS.T[LABELS, None] - WEIGHTS.T[None], axis=2)
    return np.maximum(np.divide(leads, slopes, out=np.full_like(leads, np.inf), where=slopes > 0).min(1), 0)


@pytest.fixture(scope="module")
def evaluation():
    return ja.evaluate(KEY, MODEL, IMAGES, LABELS, epsilons=[0.1, 0, 0.05])


@pytest.fixture(scope="module")
def folder(evaluation, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    evaluation.save(folder)
    return folder


def test_the_bracket_closes_on_a_linear_model(evaluation):
    found, truth = evaluation.bracket, true_distances()
    assert (found.lower <= truth).all() and (truth <= found.upper).all()
    assert found.lower == pytest.approx(truth, rel=0.02, abs=1e-4)
    assert found.upper == pytest.approx(truth, rel=0.005, abs=1e-4)
    assert list(found.status) == ["success"] * 7 + ["misclassified"]
    assert not found.missing


def test_accuracies_count_the_true_distances(folder):
    summary = json.loads((folder / "evaluation.json").read_text())
    assert summary["clean_accuracy"] == 7 / 8
    assert [at["epsilon"] for at in summary["robustness"]] == [0, 0.05, 0.1]
    for at in summary["robustness"]:
        assert (
            at["certified_accuracy"] == at["attacked_accuracy"] == np.mean(true_distances() > at["epsilon"])
        )
    assert summary["median_bracket"]["upper"] == pytest.approx(np.median(true_distances()[:7]), rel=0.005)
    assert [entry["images"] for entry in summary["classes"]] == np.bincount(LABELS).tolist()


def test_each_saved_png_is_misclassified_when_read_back(folder):
    with (folder / "images.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 8 and not rows[-1]["png"]
    assert len(list((folder / "examples").iterdir())) == 7
    for row, image in zip(rows[:7], IMAGES):
        with Image.open(folder / row["png"]) as file:
            example = np.asarray(file) / 255
        assert linear(WEIGHTS, example[None]).argmax() == int(row["png_class"]) != int(row["label"])
        distance = np.linalg.norm(example - image / 255)
        assert distance == pytest.approx(float(row["png_distance"]), rel=1e-4)
        assert float(row["lower"]) < distance < float(row["upper"]) + 2 / 255
    assert {row["label_name"] for row in rows} == {NAMES[0], "'=1+1", NAMES[2]}


def test_an_example_that_rounding_undoes_is_not_saved(tmp_path):
    assert not save_examples(
        tmp_path, prepare(MODEL, IMAGES[:2], LABELS[:2]), IMAGES[:2] / 255 + 1e-3, np.ones(2, bool)
    )
    assert not list(tmp_path.iterdir())


def test_names_stay_text_in_a_browser(folder, browser):
    page = browser(folder / "report.html")
    assert "<script" not in page and "<b>" not in page and "<title>run" not in page
    assert all(f"<td>{html.escape(name, quote=False)}</td>" in page for name in NAMES)
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 1 + 3 * 7 and all(source.startswith("data:image/png") for source in sources)


@pytest.mark.parametrize("norm", [1, math.inf])
def test_a_black_box_is_attacked_through_its_scores(norm):
    box = ja.BlackBox(lambda images: linear(WEIGHTS, images))
    found = ja.bracket(KEY, box, IMAGES[:1], LABELS[:1], norm, queries=200)
    assert found.success.all() and not found.lower.any() and "nothing is certified" in found.missing[0]
    assert linear(WEIGHTS, found.adversarial).argmax() != LABELS[0]
    assert found.upper[0] == pytest.approx(
        np.linalg.norm((found.adversarial - IMAGES[:1] / 255).ravel(), norm)
    )


def test_masked_gradients_and_unknown_operations_are_named_and_worked_around():
    def opaque(weights, images):  # a round trip through the bits leaves no derivative to rewrite
        return linear(weights, jnp.asarray(images).view(jnp.int32).view(jnp.float32))

    model = ja.Model(opaque, WEIGHTS)
    found = ja.bracket(KEY, model, IMAGES[:1], LABELS[:1], math.inf, queries=200)
    assert found.success.all() and not found.lower.any()
    assert "bitcast" in found.missing[0] and "Gradients gave no example" in found.missing[1]


def test_a_model_in_training_mode_is_not_called_robust():
    model = ja.Model(lambda weights, images: linear(weights, images - images.mean(0, keepdims=True)), WEIGHTS)
    labels = np.asarray(model(IMAGES)).argmax(1)
    with pytest.raises(InputError, match="training mode"):
        ja.certify(model, IMAGES, labels)
    evaluation = ja.evaluate(KEY, model, IMAGES, labels, queries=10)
    assert evaluation.clean_accuracy == np.mean(labels == model(IMAGES[:1]).argmax()) < 1
    assert not evaluation.bracket.lower.any() and "training mode" in evaluation.bracket.notes[0]


@pytest.mark.parametrize("options", [{"norm": 3}, {"epsilons": [-1]}, {"method": "best"}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        ja.evaluate(KEY, MODEL, IMAGES, LABELS, **options)


@pytest.mark.slow
def test_the_command_gates_on_attacked_accuracy(cli, tmp_path):
    line = "jaxattack", "evaluate", "--limit", 8, "--method", "ibp", "--json", "--fail-under"
    failed = cli(*line, "90%", "--epsilon", "0.01,3", "--out", tmp_path)
    assert failed.returncode == 1 and "is below" in failed.stderr
    assert json.loads(failed.stdout) == json.loads((tmp_path / "evaluation.json").read_text())
    assert cli(*line, "0.8", "--epsilon", "2/255").returncode == 0


@pytest.mark.parametrize("option", [("--norm", "3"), ("--epsilon", "nan"), ("--fail-under", "high")])
def test_the_command_names_a_bad_option(cli, option):
    done = cli("jaxattack", "evaluate", *option)
    assert done.returncode == 2 and option[0] in done.stderr and len(done.stderr.splitlines()) == 1
