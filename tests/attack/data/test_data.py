import functools
import gzip
import hashlib
import http.server
import io
import shutil
import subprocess
import sys
import tarfile
import threading
import types
import zipfile

import numpy as np
import pytest
from PIL import Image

from jaxattack import load_data
from jaxattack.data import downloads, open_data, photos
from jaxattack.data.splitting import open_for_training
from jaxsweep.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 6, 8, 3), np.uint8)
LABELS = np.array([0, 0, 0, 1, 1, 1])


def write(root, names, pixels=PIXELS):
    for name, image in zip(names, pixels):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name, "PNG")
    return root


def assert_loads(source, pixels=PIXELS, wanted=LABELS, **options):
    images, labels = load_data(source, **options)
    np.testing.assert_array_equal(images, pixels.astype(np.float32) / 255, strict=True)
    np.testing.assert_array_equal(labels, wanted)


@pytest.fixture
def pets(tmp_path):
    return write(tmp_path / "pets", [f"{kind}/{at}.PNG" for kind in ("cat", "dog") for at in range(3)])


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS},
        {"x_train": PIXELS[:1], "y_train": LABELS[:1], "x_test": PIXELS, "y_test": LABELS[:, None]},
        {"X": PIXELS.transpose(0, 3, 1, 2).astype(np.float32) / 255, "y": np.eye(2)[LABELS]},
        {"images": PIXELS.astype(int), "labels": np.array(["cat", "dog"])[LABELS]},
    ],
)
def test_npz(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    assert_loads(tmp_path / "data.npz")


def test_npy_finds_its_labels(tmp_path):
    np.save(tmp_path / "x_test.npy", PIXELS)
    with pytest.raises(InputError, match="--labels"):
        load_data(tmp_path / "x_test.npy")
    (tmp_path / "mine.csv").write_text(
        "id,label\n" + "".join(f"{at},{label}\n" for at, label in enumerate(LABELS))
    )
    assert_loads(tmp_path / "x_test.npy", labels=tmp_path / "mine.csv")
    np.save(tmp_path / "y_test.npy", LABELS)
    assert_loads(tmp_path / "x_test.npy", PIXELS[:2], LABELS[:2], limit=2)
    assert_loads(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PIXELS, "labels": np.array([None] * 6)}, "pickle"),
        ({"images": PIXELS, "labels": LABELS[:5]}, "6 images"),
        ({"pictures": PIXELS, "labels": LABELS}, "only pictures, labels"),
        ({"images": PIXELS - 128.0, "labels": LABELS}, "normalised"),
        ({"images": PIXELS.reshape(6, -1), "labels": LABELS}, "N, H, W, C"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_data(tmp_path / "data.npz")


@pytest.mark.parametrize("kind", ["folder", "zip", "gztar"])
def test_class_folders_with_stray_files(pets, kind):
    for stray in ("cat/Thumbs.db", "dog/._0.png", "__MACOSX/cat/0.png", "notes/readme.txt", "scores.csv"):
        (pets / stray).parent.mkdir(parents=True, exist_ok=True)
        (pets / stray).write_bytes(b"a,b\n\xff")
    write(pets, ["cover.png"])
    source = pets if kind == "folder" else shutil.make_archive(pets.parent / "all", kind, pets.parent, "pets")
    assert_loads(source)
    assert_loads(source, PIXELS[[0, 1, 3]], [0, 0, 1], limit=3)


def test_names_become_the_models_outputs(pets, tmp_path):
    (tmp_path / "list.txt").write_text("bird\r\nDog\r\ncat\r\n", "utf-8-sig")
    (tmp_path / "table.csv").write_text("index;name;note\n1;dog;barks\n2;cat;\n")
    (tmp_path / "column.csv").write_text("Class name\nbird\ndog\ncat\n")
    (tmp_path / "index.json").write_text('{"1": ["n02", "dog"], "2": ["n01", "cat"]}')
    files = [tmp_path / name for name in ("list.txt", "table.csv", "column.csv", "index.json")]
    for classes in (*files, "bird,dog,cat", "cat=2, dog=1", {"cat": 2, "dog": 1}):
        assert_loads(pets, wanted=2 - LABELS, classes=classes)
    assert_loads(pets, wanted=2 - LABELS, model=types.SimpleNamespace(class_names=("bird", "dog", "cat")))
    with pytest.raises(InputError, match=r"'cat'.*did you mean 'cats'"):
        load_data(pets, classes=["cats", "dog"])
    assert_loads(write(tmp_path / "numbered", ["10/a.png", "2/a.png"]), PIXELS[:2], [10, 2])


def test_an_arrays_own_class_names_follow_the_model(tmp_path):
    np.savez(tmp_path / "data.npz", images=PIXELS, labels=LABELS, class_names=["cat", "dog"])
    assert_loads(
        tmp_path / "data.npz", wanted=1 - LABELS, model=types.SimpleNamespace(class_names=("dog", "cat"))
    )
    assert_loads(tmp_path / "data.npz", model=types.SimpleNamespace(class_names=("Katze", "Hund")))
    assert_loads(tmp_path / "data.npz", wanted=3 + 2 * LABELS, classes="cat=3,dog=5")


def test_training_takes_the_sources_split_or_holds_images_out(tmp_path):
    write(
        tmp_path,
        ["train/a/0.png", "train/b/0.png", "train/c/0.png", "val/b/0.png", "val/c/0.png", "test/0.png"],
    )
    learn, test = open_for_training(str(tmp_path), None)
    assert (learn.labels.tolist(), test.labels.tolist()) == ([0, 1, 2], [1, 2])
    learn, test = open_for_training("digits", None)
    assert (
        len({image.tobytes() for image in (*learn.images, *test.images)})
        == 256
        == len(learn.labels) + len(test.labels)
    )


def test_photos_as_people_have_them(tmp_path):
    (tmp_path / "0").mkdir()
    colour, grey = PIXELS[0], PIXELS[0, :, :, 0]
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    Image.fromarray(np.rot90(colour)).save(tmp_path / "0/a.png", exif=exif)
    Image.fromarray(grey).save(tmp_path / "0/b.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "0/c.png")
    indexed = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    indexed.putpalette(colour.tobytes())
    indexed.save(tmp_path / "0/d.png")
    Image.fromarray(np.dstack([colour, np.where(grey > 128, 255, 0).astype(np.uint8)])).save(
        tmp_path / "0/e.png"
    )
    Image.new("CMYK", (50, 90), (0, 255, 255, 0)).save(tmp_path / "0/f.JPG", exif=exif, quality=100)
    as_grey, red = np.dstack([grey] * 3), np.broadcast_to([255, 0, 0], colour.shape)
    wanted = [colour, as_grey, as_grey, colour, np.where(as_grey > 128, colour, 255), red]
    data = open_data(tmp_path)
    np.testing.assert_allclose(data.images[:], wanted, atol=1)
    assert data.notes == ("1 of 6 photos were scaled and cropped to 6 x 8",)
    assert load_data(tmp_path, model=types.SimpleNamespace(input_shape=(4, 4, 1)))[0].shape == (6, 4, 4, 1)


def test_resize_and_crop(pets, tmp_path):
    np.savez(tmp_path / "data.npz", images=PIXELS, labels=LABELS)
    doubled = np.array(
        [Image.fromarray(image).resize((16, 12), Image.Resampling.BILINEAR) for image in PIXELS]
    )
    for source in (pets, tmp_path / "data.npz"):
        assert_loads(source, PIXELS[:, 1:5, 2:6], crop=4)
        assert_loads(source, doubled[:, 1:11, 3:13], resize=12, crop="10")
        assert_loads(source, doubled, resize="12x16")
        with pytest.raises(InputError, match="can't cut 7 x 7"):
            load_data(source, crop=7)


@pytest.mark.parametrize(
    "table",
    [
        "file,label\n0.png,1\n1.png,0\n2.png,1\n",
        "0.png,1\n1.png,0\n2.png,1",
        "\ufeffsep=;\r\nMy photos;\r\n;\r\nTier;Datei\r\n"
        "dog;img\\0.PNG\r\n\r\n Cat ;img\\1.png\r\nDog;2.png\r\n",
        'id\tnote\tLabel\n0\t"a\tb"\t1.0\n1\t\t0.0\n2\t\t1.000e+00\n',
        ",path,class\n0,/home/me/img/0.png,1\n1,./img/1.png,0\n2,2.png,1\n",
    ],
)
def test_label_tables(tmp_path, table):
    write(tmp_path, [f"img/{at}.png" for at in range(4)])
    (tmp_path / "truth.csv").write_text(table, "utf-8", newline="")
    for source in (tmp_path, tmp_path / "truth.csv"):
        assert_loads(source, PIXELS[:3], [1, 0, 1])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\nz.png,1\na.png,0", "line 2: there is no photo 'z.png'"),
        ("z,1\na,0\nb,1", "no photo 'z'"),
        ("file,label\na.png,1\nb.png,", "line 3: no label"),
        ("a.png,1\nb.png,0\na.png,0", "labelled both"),
        ("a.png,1\nb.png,0\nc.png,1.5", "'1.5'"),
        ("file,one,other\na.png,1,0", "several columns"),
        ("file,label\nx.jpg,1", "names none of the photos"),
    ],
)
def test_bad_label_tables_are_named(tmp_path, table, message):
    write(tmp_path, ["a.png", "b.png", "c.png"])
    (tmp_path / "labels.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        load_data(tmp_path)


def test_damaged_and_oversized_files_are_named(pets, monkeypatch):
    archive = pets.parent / "all.tar.gz"
    shutil.make_archive(pets.parent / "all", "gztar", pets)
    archive.write_bytes(archive.read_bytes()[:700])
    with pytest.raises(InputError, match="archive"):
        load_data(archive)
    (pets / "dog/1.PNG").write_bytes((pets / "dog/1.PNG").read_bytes()[:80])
    with pytest.raises(InputError, match=r"1\.PNG can't be read"):
        load_data(pets)
    monkeypatch.setattr(photos, "MAX_PIXELS", 47)
    with pytest.raises(InputError, match="megapixels"):
        open_data(pets)


def test_an_archive_cannot_reach_outside(pets, tmp_path):
    with zipfile.ZipFile(tmp_path / "pets/up.zip", "w") as archive:
        archive.writestr("../escaped.png", (pets / "cat/0.PNG").read_bytes())
    with pytest.raises(InputError, match="points outside"):
        load_data(tmp_path / "pets/up.zip")
    (pets / "cat/link.png").symlink_to(write(tmp_path, ["private.png"]) / "private.png")
    assert_loads(shutil.make_archive(tmp_path / "linked", "tar", pets))
    assert not (tmp_path / "escaped.png").exists()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """publish(name, content) puts a file, with its checksum, on a local stand-in for the publishers."""
    site = tmp_path / "site"
    site.mkdir()
    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setenv("JAXATTACK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(
        downloads, "ADDRESSES", dict.fromkeys(downloads.NAMES, f"http://127.0.0.1:{server.server_port}/")
    )

    def put(name, content):
        (site / name).write_bytes(content)
        monkeypatch.setitem(downloads.SHA256, name, hashlib.sha256(content).hexdigest())
        return site / name

    yield put
    server.shutdown()
    server.server_close()


def test_mnist_is_checked_and_cached(publish):
    digits = np.resize(PIXELS, (6, 28, 28, 1))
    with pytest.raises(InputError, match="could not download"):
        load_data("mnist")
    labels = publish("t10k-labels-idx1-ubyte.gz", gzip.compress(bytes(8) + bytes(LABELS.tolist())))
    content = gzip.compress(bytes(16) + digits.tobytes())
    images = publish("t10k-images-idx3-ubyte.gz", content)
    images.write_bytes(content + b"!")
    with pytest.raises(InputError, match="checksum"):
        load_data("mnist")
    images.write_bytes(content)
    assert_loads("mnist", digits)
    images.unlink()
    labels.unlink()
    assert_loads("mnist", digits)


def test_cifar10(publish):
    images, buffer = np.resize(PIXELS, (6, 32, 32, 3)), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, rows in {"data_batch_2": (2, 3), "test_batch": (4, 5), "data_batch_1": (0, 1)}.items():
            content = b"".join(bytes([row]) + images[row].transpose(2, 0, 1).tobytes() for row in rows)
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    publish("cifar-10-binary.tar.gz", buffer.getvalue())
    assert_loads("cifar10", images[4:], [4, 5])
    assert_loads("cifar10", images[:4], [0, 1, 2, 3], split="train")


def test_a_bad_file_is_reported_without_importing_jax(tmp_path):
    (tmp_path / "bad.npz").write_text("no")
    program = (
        "import sys\nfrom jaxattack.cli.options import Inputs\n"
        "try: Inputs(data=sys.argv[1]).open()\nexcept ValueError as error: print(error, 'jax' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "bad.npz"], text=True)
    assert "damaged" in output and output.endswith("False\n")
