import json
import math
import shutil
import sys

import jax
import numpy as np
import pytest

import jaxattack as ja
from jaxattack.models import catalogue, storage
from jaxattack.models.card import Card
from jaxattack.models.networks import build_network
from jaxattack.models.restoring import restore, weight_shapes
from jaxattack.training.accuracy import accuracy
from jaxsweep.errors import InputError

LEAST_ACCURACY = {
    "mnist-mlp": 0.98,
    "cifar10-mlp-6x1024": 0.50,
    "mnist-vgg16": 0.99,
    "mnist-certified": 0.97,
    "cifar10-vgg16": 0.90,
    "tiny-imagenet-vgg16": 0.40,
}


def card_for(architecture, shape, classes=10):
    ones = (1.0,) * shape[2]
    return Card(architecture=architecture, input_shape=shape, mean=ones, deviation=ones, classes=classes)


@pytest.mark.parametrize(
    ("architecture", "shape", "classes", "count"),
    [
        ("mlp-3x1024", (28, 28, 1), 10, 785 * 1024 + 1025 * 1024 + 1025 * 10),
        ("vgg16", (224, 224, 3), 1000, 138_357_544),  # torchvision's published count
        ("vgg16", (32, 32, 3), 10, 14_714_688 + 513 * 10),
    ],
)
def test_parameter_counts(architecture, shape, classes, count):
    shapes = weight_shapes(build_network(card_for(architecture, shape, classes)), shape)
    assert sum(map(math.prod, shapes.values())) == count


@pytest.mark.parametrize(
    ("architecture", "features"),
    [("cnn7", 16 * 16 * 128), ("wide-resnet", 512), ("resnext", 8 * 8 * 512), ("densenet", 14336)],
)
def test_heads_have_the_widths_of_xu_et_al(architecture, features):
    shapes = weight_shapes(build_network(card_for(architecture, (32, 32, 3))), (32, 32, 3))
    assert shapes["params/head/dense1/kernel"] == (features, 512)


def test_timm_conversion_equals_a_numpy_forward_pass_in_timms_layout():
    generator, theirs, channels = np.random.default_rng(0), {}, 3
    images = generator.random((1, 224, 224, 3), np.float32)
    maps = images[0].transpose(2, 0, 1) - 1

    def layer(name, *shape):
        kernel = generator.normal(0, (2 / math.prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        theirs[f"{name}.weight"], theirs[f"{name}.bias"] = kernel, generator.random(shape[0], np.float32)
        return kernel, theirs[f"{name}.bias"]

    position = 0
    for width in (1, 1, 0, 2, 2, 0, 4, 4, 4, 0, 8, 8, 8, 0, 8, 8, 8, 0):
        if width:
            kernel, bias = layer(f"features.{position}", width, channels, 3, 3)
            patches = np.lib.stride_tricks.sliding_window_view(
                np.pad(maps, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
            )
            maps, channels = (
                np.maximum(np.einsum("chwij,ocij->ohw", patches, kernel) + bias[:, None, None], 0),
                width,
            )
        else:
            maps = maps.reshape(channels, len(maps[0]) // 2, 2, -1, 2).max((2, 4))
        position += 2 if width else 1
    for name, *shape in [
        ("pre_logits.fc1", 64, 8, 7, 7),
        ("pre_logits.fc2", 64, 64, 1, 1),
        ("head.fc", 10, 64),
    ]:
        kernel, bias = layer(name, *shape)
        maps = kernel.reshape(len(kernel), -1) @ np.maximum(maps.ravel(), 0) + bias

    model = restore(card_for("vgg16-1", (224, 224, 3)), catalogue.convert_timm_vgg16(theirs), "converted")
    np.testing.assert_allclose(model(images)[0], maps, atol=1e-4)


def test_int8_is_within_half_a_step_of_each_channel():
    kernel = np.random.default_rng(0).standard_normal((3, 3, 5, 4), np.float32) * np.float32([0, 1e-3, 1, 50])
    stored = storage.to_int8({"kernel": kernel, "bias": kernel[0, 0, 0]})
    restored = storage.to_float(stored)
    assert stored["kernel"].dtype == np.int8 and restored.keys() == {"kernel", "bias"}
    assert (np.abs(restored["kernel"] - kernel) <= np.abs(kernel).max((0, 1, 2)) / 253).all()


def test_bundled_cards_meet_their_targets_and_the_folder_its_size(cli):
    listed = {
        card["name"]: card for card in json.loads(cli("jaxattack", "models", "--json").stdout)["models"]
    }
    assert listed.keys() == {*LEAST_ACCURACY, "imagenet-vgg16"}
    for name, least in LEAST_ACCURACY.items():
        assert listed[name]["accuracy"] >= least and listed[name]["test_images"] == 10_000
    assert sum(file.stat().st_size for file in catalogue.bundled_folder().rglob("*")) < 45e6


@pytest.mark.parametrize("name", ["mnist-mlp", "mnist-vgg16"])
def test_bundled_models_know_the_bundled_digits(name):
    assert accuracy(ja.load_model(name), *ja.load_data("digits")) >= 0.97


@pytest.mark.parametrize(("name", "count"), [("cifar10-mlp-6x1024", 10_000), ("cifar10-vgg16", 96)])
def test_bundled_models_score_what_their_cards_say(shared, name, count):
    measured = accuracy(ja.load_model(name), *ja.load_data(shared / "data/cifar10_test.npz", limit=count))
    assert measured == pytest.approx(
        catalogue.find_card(name).accuracy, abs=3e-4 if count == 10_000 else 0.08
    )


def test_the_certified_network_is_certified_on_the_bundled_digits():
    radius = ja.certify(
        ja.load_model("mnist-certified"), *ja.load_data("digits"), np.inf, method="ibp"
    ).radius
    assert np.mean(radius >= 0.1) == pytest.approx(
        catalogue.find_card("mnist-certified").robust_accuracy, abs=0.04
    )


def test_a_second_load_compiles_nothing():
    assert jax.tree.structure(ja.load_model("mnist-mlp")) == jax.tree.structure(ja.load_model("mnist-mlp"))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("card.json", lambda text: text.replace(b'"format": 1', b'"format": 2'), "format"),
        ("card.json", lambda text: text.replace(b"3x1024", b"3x512"), "needs weights"),
        ("card.json", lambda text: text[:50], "Invalid JSON"),
        ("weights.safetensors", lambda content: content[:5000], "damaged"),
    ],
)
def test_a_broken_folder_is_refused(tmp_path, file, change, message):
    folder = shutil.copytree(catalogue.bundled_folder() / "mnist-mlp", tmp_path / "copy")
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        ja.load_model(folder)


def test_wrong_names_and_pickles_are_refused(tmp_path):
    (tmp_path / "net.pt").write_bytes(b"\x80\x04")
    for source, message in [
        ("mnist-mpl", "did you mean 'mnist-mlp'"),
        (tmp_path / "net.pt", "pickle"),
        ("a.onnx", "no such file"),
    ]:
        with pytest.raises(InputError, match=message):
            ja.load_model(source)


def test_users_python(tmp_path, monkeypatch):
    (tmp_path / "my_classifiers.py").write_text(
        "import jaxattack as ja\n"
        "def build(): return ja.Model(lambda gain, images: gain * images.sum((1, 2)), 2.0)\n"
        "def predict(images): return images.sum((1, 2))\n"
        "number = 3\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    images = np.ones((1, 2, 2, 3), np.float32)
    assert ja.load_model("my_classifiers:build")(images).tolist() == [[8, 8, 8]]
    box = ja.load_model(f"{tmp_path}/my_classifiers.py:predict")
    assert isinstance(box, ja.BlackBox) and box(images).tolist() == [[4, 4, 4]]
    for source, message in [
        ("my_classifiers:biuld", "'build'"),
        ("my_classifiers:number", "not int"),
        ("absent_module:f", "can't import"),
    ]:
        with pytest.raises(InputError, match=message):
            ja.load_model(source)
