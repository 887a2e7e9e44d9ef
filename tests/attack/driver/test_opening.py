import jax
import numpy as np
import onnx.parser
import pytest
from PIL import Image

import jaxattack as ja
from jaxattack.cli.options import Inputs
from jaxattack.core import inputs
from jaxattack.driver import opening
from jaxattack.driver.attacking import attack_subject
from jaxattack.driver.scoring import ModelScorer
from jaxsweep.errors import InputError


def test_clean_accuracy_is_shown_on_standard_error(capsys):
    subject = Inputs().open()
    images, labels = ja.load_data("digits")
    right = int(np.sum(np.argmax(subject.model(images), 1) == labels))
    shown = capsys.readouterr()
    assert f"({right} of 256)" in shown.err and not shown.out


@pytest.mark.parametrize(("fault", "cause"), [("labels", "numbered differently"), ("images", "trained on")])
def test_near_chance_it_stops_and_says_why(tmp_path, fault, cause):
    images, labels = ja.load_data("digits")
    wrong = {"labels": (labels + 3) % 10} if fault == "labels" else {"images": np.zeros_like(images)}
    np.savez(tmp_path / "wrong.npz", **{"images": images, "labels": labels} | wrong)
    with pytest.raises(InputError, match=f"near chance.*{cause}"):
        Inputs(data=str(tmp_path / "wrong.npz")).open()
    assert Inputs(data=str(tmp_path / "wrong.npz"), allow_chance=True).open().accuracy < 0.19


def test_photos_are_fitted_to_the_model_and_arrays_are_not(tmp_path):
    images, labels = ja.load_data("digits", limit=8)
    for at, (image, label) in enumerate(zip(images, labels)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        photo = Image.fromarray(np.uint8(image[..., 0] * 255)).convert("RGB").resize((50 + at, 50))
        photo.save(tmp_path / f"{label}/{at}.jpg")
    subject = Inputs(data=str(tmp_path)).open()
    assert subject.images.shape == (8, 28, 28, 1) and subject.accuracy == 1
    with pytest.raises(InputError, match=r"\(32, 32, 3\), but digits has \(28, 28, 1\)"):
        Inputs(model="cifar10-mlp-6x1024").open()


def test_a_black_box_is_asked_about_each_clean_image_once(monkeypatch):
    asked = []
    box = ja.BlackBox(
        lambda images: asked.append(len(images)) or np.resize(images.sum((1, 2, 3)), (10, len(images))).T
    )
    monkeypatch.setattr(opening, "find_object", lambda source: box)
    subject = Inputs(model="mine:box", limit=5).open(batch_size=2)
    assert asked == [2, 2, 1]
    result = attack_subject(
        jax.random.key(0), subject.take(np.arange(1, 5)), ja.Square(queries=5), quantize=True
    )
    assert sum(asked) == 1 + result.queries.sum()


@pytest.mark.slow
def test_evaluate_validates_and_classifies_once(monkeypatch):
    calls = []

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or function(*given))

    model, data = ja.load_model("mnist-mlp"), ja.load_data("digits", limit=4)
    count(inputs, "_channels_last")  # inside `as_images`, under whichever name that was imported
    count(ModelScorer, "clean_logits")
    ja.evaluate(jax.random.key(0), model, *data)
    assert calls == ["_channels_last", "clean_logits"]


COLOURS = np.random.default_rng(0).integers(0, 256, (60, 2, 8, 3)).astype(np.uint8)
WEIGHTS = np.random.default_rng(1).normal(size=(48, 11)).astype(np.float32)
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def classes_of(inputs):
    return (np.tanh(inputs.transpose(0, 3, 1, 2).reshape(len(inputs), -1) - 0.5) @ WEIGHTS).argmax(1)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """`classes_of` as an ONNX file that shows no preprocessing."""
    text = """<ir_version: 8, opset_import: ["" : 13]> net (float[N, 3, 2, 8] x) => (float[N, 11] y) {
        flat = Flatten(x) rectified = Relu(flat) below = Sub(flat, rectified) whole = Add(rectified, below)
        centred = Sub(whole, half) hidden = Tanh(centred) y = MatMul(hidden, weights) }"""
    model, path = onnx.parser.parse_model(text), tmp_path_factory.mktemp("network") / "network.onnx"
    for name, values in {"half": np.float32(0.5), "weights": WEIGHTS}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    onnx.save(model, path)
    return str(path)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (classes_of(COLOURS[..., ::-1] / 255), {"channels": "bgr"}),
        (classes_of(COLOURS * 1.0), {"input_range": "255"}),
        (
            classes_of(((COLOURS / 255 - MEAN) / DEVIATION)[..., ::-1]),
            {"channels": "bgr", "mean": "0.485,0.456,0.406", "deviation": "0.229,0.224,0.225"},
        ),
        (classes_of(COLOURS / 255) + 1, {"classes": "from-1"}),
        (np.array(sorted(range(11), key=str))[classes_of(COLOURS / 255)], {"classes": "sorted"}),
    ],
)
def test_a_far_better_reading_is_named_and_its_options_work(network, tmp_path, labels, options):
    np.savez(data := str(tmp_path / "data.npz"), images=COLOURS, labels=labels)
    words = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    with pytest.raises(InputError, match=words):
        Inputs(model=network, data=data).open()
    options = {name: int(value) if value.isdecimal() else value for name, value in options.items()}
    assert Inputs(model=network, data=data, **options).open().accuracy == 1


def test_a_weak_model_is_not_stopped_and_each_guess_is_stated(network, tmp_path):
    labels = (classes_of(COLOURS / 255) + (np.arange(60) < 25)) % 11
    np.savez(tmp_path / "data.npz", images=COLOURS, labels=labels)
    notes = " ".join(Inputs(model=network, data=str(tmp_path / "data.npz")).open().notes)
    assert all(option in notes for option in ("--channels", "--input-range", "--layout"))
