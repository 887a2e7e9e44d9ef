import json
import math
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxattack as ja
from jaxattack.data.splitting import open_for_training
from jaxattack.models.card import Recipe, read_card
from jaxattack.models.networks import Conv, FlaxClassifier, Head
from jaxattack.models.storage import read_arrays
from jaxattack.training import stepping
from jaxattack.training import trainer as training
from jaxsweep.errors import InputError


@pytest.fixture(scope="module")
def bars():
    """Noise with a bright row (class 0) or a bright column (class 1)."""
    generator = np.random.default_rng(0)
    images, labels = generator.integers(0, 80, (80, 8, 8, 1), np.uint8), np.arange(80) % 2
    for image, label, at in zip(images, labels, generator.integers(2, 6, 80)):
        (image.swapaxes(0, 1) if label else image)[at] = 255
    return images, labels


def test_a_killed_command_resumes_to_the_same_weights(tmp_path, cli):
    line = ["train", "--data=digits", "--arch=mlp-2x16", "--epochs=40", "--batch-size=32", "--shift=1"]
    line += ["--dropout=0.1", "--json"]
    killed, checkpoint = tmp_path / "killed", tmp_path / "killed/checkpoint.safetensors"
    arguments = [sys.executable, "-m", "jaxattack", *line, "--out", killed, "--checkpoint-seconds", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not (killed / "card.json").exists()

    learn, test = open_for_training("digits", None)
    settings = {"epochs": 40, "batch_size": 32, "shift": 1, "dropout": 0.1, "class_names": learn.class_names}
    with pytest.raises(InputError, match="unfinished run"):
        training.train(jax.random.key(1), "mlp-2x16", learn.images, learn.labels, out=killed, **settings)
    resumed = cli("jaxattack", *line, "--out", killed)
    assert "Resuming" in resumed.stderr
    training.train(
        jax.random.key(0), "mlp-2x16", learn.images, learn.labels, out=tmp_path / "alone", **settings
    )
    np.testing.assert_equal(
        *(read_arrays(tmp_path / name / "weights.safetensors") for name in ("killed", "alone"))
    )

    right = np.mean(np.argmax(ja.load_model(killed)(test.images), 1) == test.labels)
    assert json.loads(resumed.stdout)["accuracy"] == right > 0.5
    assert sorted(file.name for file in killed.iterdir()) == ["card.json", "weights.safetensors"]


@pytest.mark.slow
def test_convolutions_learn_and_a_head_can_be_trained_on_them(tmp_path, bars):
    images, labels = bars
    key, first = jax.random.key(0), tmp_path / "first"
    settings = {
        "epochs": 15,
        "batch_size": 20,
        "learning_rate": 5e-3,
        "test": (images[60:], labels[60:]),
        "int8": True,
    }
    model = training.train(key, "cnn7-4", images[:60], labels[:60], out=first, **settings)
    assert read_card(first).accuracy >= 0.95
    np.testing.assert_equal(jax.device_get(ja.load_model(first).params), jax.device_get(model.params))

    written = (first / "weights.safetensors").stat().st_mtime_ns
    training.train(key, "cnn7-4", images[:60], labels[:60], out=first, **settings)
    with pytest.raises(InputError, match="already holds another model"):
        training.train(key, "cnn7-4", images, labels, out=first, **settings)
    assert (first / "weights.safetensors").stat().st_mtime_ns == written

    second = training.train(
        key,
        "cnn7-4",
        images[:60],
        1 - labels[:60],
        start=str(first),
        freeze=["features"],
        epochs=20,
        learning_rate=0.02,
    )
    before, after = (flatten_dict(jax.device_get(one.params), sep="/") for one in (model, second))
    assert {name.split("/")[1] for name in before if not np.array_equal(before[name], after[name])} == {
        "head"
    }
    assert np.mean(np.argmax(second(images[60:]), 1) != labels[60:]) >= 0.9


def test_augmentation_draws_every_shift_and_mirror():
    image = np.arange(25.0, dtype=np.float32).reshape(5, 5)
    padded = np.pad(image, 1, "reflect")
    shifted = [padded[row : row + 5, column : column + 5] for row in range(3) for column in range(3)]
    drawn = jax.jit(stepping.augment, static_argnums=(2, 3))(
        jax.random.key(0), np.tile(image[..., None], (300, 1, 1, 1)), 1, True
    )
    assert {one.tobytes() for one in np.asarray(drawn)} == {
        one[:, ::way].tobytes() for one in shifted for way in (1, -1)
    }


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("vgg19", {}, "did you mean 'vgg16'"),
        ("mlp-2x4", {"epochs": 0}, "epochs"),
        ("mlp-2x4", {"start": "mnist-mlp"}, "no layer of mnist-mlp fits"),
        ("mlp-2x4", {"freeze": ["head"]}, "can't freeze"),
        ("mlp-2x4", {"learning_rate": 1e30}, "not finite"),
        ("mlp-2x4", {"robust": "pgd"}, "epsilon go together"),
        ("mlp-2x4", {"robust": "certified", "epsilon": 8}, "8/255"),
    ],
)
def test_bad_settings_are_named(bars, architecture, settings, message):
    with pytest.raises(InputError, match=message):
        training.train(jax.random.key(0), architecture, *bars, **settings)


def test_a_second_run_into_the_folder_is_refused_and_ctrl_c_keeps_the_steps(
    tmp_path, bars, monkeypatch, capsys
):
    def run(seed, name):
        out = tmp_path / name
        return ja.train(jax.random.key(seed), "mlp-2x4", *bars, batch_size=20, out=out, progress=True)

    step, calls = stepping.step, []

    def disturbed(*arguments, **options):
        calls.append(step(*arguments, **options))
        if len(calls) == 3:
            with pytest.raises(InputError, match="another run is training"):
                run(1, "stopped")
        if len(calls) == 5:
            signal.raise_signal(signal.SIGINT)
        return calls[-1]

    monkeypatch.setattr(stepping, "step", disturbed)
    with pytest.raises(KeyboardInterrupt):
        run(0, "stopped")
    assert "keeps the first 5 of 40 steps" in capsys.readouterr().err
    resumed = run(0, "stopped")
    assert len(calls) == 40
    np.testing.assert_equal(*jax.device_get((resumed.params, run(0, "alone").params)))


@pytest.mark.parametrize("name", ["convolutional", "int8"])
def test_model_folders_of_format_1_open(name, bars):
    """The folders, and their scores, were written by version 0.1.0."""
    folder = Path(__file__).parent / "format1" / name
    np.testing.assert_allclose(ja.load_model(folder)(bars[0][:4]), np.load(folder / "scores.npy"), atol=1e-5)


def test_a_checkpoint_of_format_1_resumes(tmp_path, bars, capsys):
    stored = Path(__file__).parent / "format1"
    folder = shutil.copytree(stored / "unfinished", tmp_path / "run")
    model = ja.train(jax.random.key(0), "mlp-2x4", *bars, batch_size=20, int8=True, out=folder, progress=True)
    assert "Resuming after step 7 " in capsys.readouterr().err
    np.testing.assert_allclose(model(bars[0][:4]), np.load(stored / "int8/scores.npy"), atol=1e-2)


@pytest.mark.slow
def test_certified_training_certifies_what_plain_training_does_not(tmp_path, bars):
    images, labels = bars
    settings = {"epochs": 40, "batch_size": 20, "learning_rate": 0.01, "test": (images[60:], labels[60:])}
    robust = {"robust": "certified", "epsilon": 0.15, "norm": math.inf, "out": tmp_path}
    models = [
        ja.train(jax.random.key(0), "cnn4-4", images[:60], labels[:60], **settings, **more)
        for more in ({}, robust)
    ]
    # The radii come from `Propagator`, which shares no loop with the bounds of training.
    radii = [ja.certify(model, *settings["test"], math.inf, method="ibp").radius for model in models]
    plain, trained = np.mean(np.array(radii) >= 0.15, 1)
    card = read_card(tmp_path)
    assert plain <= 0.3 and 0.8 <= trained == card.robust_accuracy
    assert "of 20 test images are certified at L∞ 0.15" in card.robustness()


def test_adversarial_training_gives_up_a_feature_that_an_attack_can_flip():
    """One pixel tells the class in 9 images of 10; all the others tell it always, but only faintly."""
    labels = np.arange(200) % 2
    images = 0.45 + 0.1 * np.broadcast_to(labels[:, None, None, None], (200, 8, 8, 1))
    images[:, 0, 0, 0] = labels ^ (np.arange(200) < 20)
    settings = {"epochs": 20, "batch_size": 20, "learning_rate": 0.01}
    broken = []
    for more in ({}, {"robust": "pgd", "epsilon": 0.1, "attack_steps": 2}):
        model = ja.train(jax.random.key(0), "mlp-1x1", images, labels, **settings, **more)
        result = ja.attack(jax.random.key(0), model, images[20:], labels[20:], ja.PGD(0.1, math.inf))
        broken.append(np.mean(np.argmax(model(result.adversarial), 1) != labels[20:]))
    assert broken == [1, 0]


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, maps, training):
        return nn.relu(nn.BatchNorm(not training, momentum=0.9)(Conv(2)(maps)))


def test_the_certified_loss_at_radius_0_is_the_plain_one_under_batch_normalisation():
    network = FlaxClassifier(Normalised(), Head((5,), 3, 0.0), (0.5,), (0.3,))
    images = np.random.default_rng(0).random((6, 4, 4, 1), np.float32)
    weights = flatten_dict(jax.device_get(jax.jit(network.init)(jax.random.key(0), images)), sep="/")
    learned = {name: array for name, array in weights.items() if name.startswith("params")}
    statistics = {name: array for name, array in weights.items() if name not in learned}

    def step(progress, **settings):
        recipe = Recipe(**settings)
        arguments = (
            jax.random.key(0),
            stepping.start_state(learned, statistics, recipe),
            {},
            images,
            np.arange(6) % 3,
        )
        state, loss = stepping.step(*arguments, progress, network=network, recipe=recipe, extracted=False)
        return np.concatenate([loss[None], *state.statistics.values()])

    plain, robust = step(0.0), {"robust": "certified", "epsilon": 0.1, "norm": 2}
    np.testing.assert_allclose(step(0.0, **robust), plain, rtol=1e-3)
    assert step(1.0, **robust)[0] > 1.05 * plain[0]
