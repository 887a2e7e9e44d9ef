import importlib.util
import json
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import jaxattack as ja
from jaxsweep.errors import InputError

IMAGES = np.random.default_rng(0).random((5, 8, 6, 3), np.float32)
SHAPE = IMAGES.shape[1:]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXATTACK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def network(torch):
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(96, 3)
    return nn.Sequential(*layers)


def test_a_module_has_its_scores_and_gradients_and_is_left_as_it_was(torch, network):
    network[1].eval()
    model = ja.load_model(network, input_shape=SHAPE, mean=[0.1, 0.2, 0.3], deviation=0.5)
    assert [part.training for part in network] == [True, False, True, True, True, True]
    pixels = torch.tensor(IMAGES, requires_grad=True)
    scores = network.eval()(((pixels - torch.tensor([0.1, 0.2, 0.3])) / 0.5).permute(0, 3, 1, 2))
    scores[:, 0].sum().backward()
    np.testing.assert_allclose(model(IMAGES), scores.detach(), atol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda x: model(x)[:, 0].sum())(IMAGES), pixels.grad, atol=1e-5)
    assert (ja.certify(model, IMAGES[:1], model(IMAGES[:1]).argmax(1)).radius > 0).all()


def test_the_cache_follows_weights_and_code_and_mends_itself(torch, network, cache, monkeypatch):
    def files():
        ja.load_model(network, input_shape=SHAPE, black_box=False)
        return list(cache.rglob("*.onnx"))

    (first,) = files()
    first.write_bytes(first.read_bytes()[:100])
    assert len(files()) == 1 and first.stat().st_size > 100
    with monkeypatch.context() as patch:
        patch.delattr(torch.onnx, "export")
        assert len(files()) == 1
    network[-1].bias.data[0] += 1e-6
    assert len(files()) == 2
    network.register_forward_pre_hook(lambda _, given: torch.round(given[0] * 65535) / 65535)
    assert len(files()) == 3


def test_an_export_that_scores_otherwise_is_not_trusted(torch, monkeypatch):
    class Branching(torch.nn.Flatten):
        def forward(self, images):
            return torch.stack([one.flatten() * (1 if one.mean() > 0.3 else -1) for one in images])

    monkeypatch.setattr("jaxattack.models.pytorch.ATTEMPTS", ((False, False),))
    box = ja.load_model(Branching(), input_shape=SHAPE)
    assert isinstance(box, ja.BlackBox) and "scores differ" in box.name
    with torch.no_grad():
        np.testing.assert_allclose(
            box(IMAGES), Branching()(torch.tensor(IMAGES).permute(0, 3, 1, 2)), atol=1e-6
        )


@pytest.mark.parametrize(
    ("shape", "message"),
    [(None, "needs input_shape"), ((3, 8, 6), r"pass \(8, 6, 3\)"), ((9, 9, 3), "fails on a batch")],
)
def test_a_wrong_shape_is_named(network, shape, message):
    with pytest.raises(InputError, match=message):
        ja.load_model(network, input_shape=shape)


def test_a_command_converts_a_module_at_the_size_of_the_data(torch, tmp_path, cli):
    source = "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))"
    (tmp_path / "mine.py").write_text(source)
    options = "--limit=4", "--mean=0.13", "--allow-chance", "--json"
    done = cli("jaxattack", "certify", f"--model={tmp_path}/mine.py:build", *options)
    assert "mean_radius" in json.loads(done.stdout)


def test_without_the_extra_the_message_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    (tmp_path / "needs_timm.py").write_text("import timm")
    monkeypatch.syspath_prepend(tmp_path)
    for source in ("timm/resnet18.a1_in1k", "needs_timm:build"):
        with pytest.raises(InputError, match=r'pip install "\.\[torch\]"'):
            ja.load_model(source)


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs timm")
def test_a_timm_network_prepares_photos_as_timm_does_and_then_needs_no_timm(torch, tmp_path, monkeypatch):
    import timm

    try:
        model = ja.load_model("timm/resnet18.a1_in1k")
    except InputError as error:
        if "can't download" not in str(error):
            raise
        pytest.skip("needs the Hub")
    photo = Image.fromarray(np.uint8(255 * IMAGES[0])).resize((333, 421), Image.Resampling.NEAREST)
    for name in ("n01443537", "tench"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        photo.save(tmp_path / "photos" / name / "one.png")
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    monkeypatch.setitem(sys.modules, "timm", None)
    again = ja.load_model("timm/resnet18.a1_in1k")
    images, labels = ja.load_data(tmp_path / "photos", model=again)
    assert labels.tolist() == [1, 0] and again.class_names == model.class_names
    np.testing.assert_allclose(again(images[:1]), theirs(transform(photo)[None]).detach(), atol=1e-2)
