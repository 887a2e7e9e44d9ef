import jax
import numpy as np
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
    wrong = {"labels": (labels + 1) % 10} if fault == "labels" else {"images": np.zeros_like(images)}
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
    monkeypatch.setattr(opening, "load_model", lambda source: box)
    subject = Inputs(model="mine:box", limit=5).open(batch_size=2)
    assert asked == [2, 2, 1]
    result = attack_subject(
        jax.random.key(0), subject.take(np.arange(1, 5)), ja.Square(queries=5), quantize=True
    )
    assert sum(asked) == 1 + result.queries.sum()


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
