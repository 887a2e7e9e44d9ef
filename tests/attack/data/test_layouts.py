"""Labels as the well-known data sets lay them out, rarer photos, large arrays, and the guesses made."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from jaxattack import load_data
from jaxattack.data import open_data
from jaxsweep.errors import InputError

GREY = np.random.default_rng(0).integers(0, 256, (4, 6), np.uint8)


def write(root, *names, pixels=GREY, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name, **options)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("val.txt", "a.png 1\nb c.png 0\nd.png 1\n"),
        ("labels.txt", "My photos\nfile  label\na.png  sheep dog \nb c.png  cat\nd.png  sheep dog\n"),
        ("val_annotations.txt", "a.png\tn02\t0\t3\t4\t5\nb c.png\tn01\t1\t1\t2\t2\nd.png\tn02\t0\t0\t9\t9\n"),
        ("list.txt", '#Image CLASS-ID SPECIES BREED\na 1 1 1\n"b c" 0 1 2\nd 1 2 3\n'),
        ("truth.csv", "image,MEL,BCC,UNK\n,-,-,-\na,0.0,1.0,0.0\nb c,1.0,0.0,0.0\nd,0.0,1.0,0.0\n"),
        ("_classes.csv", "filename, dog, cat\na.png, 0, 1\nb c.png, 1, 0\nd.png, , 1\n"),
    ],
)
def test_lists_and_one_hot_columns(tmp_path, name, table):
    write(tmp_path, "images/a.png", "images/b c.png", "images/d.png")
    (tmp_path / "README.txt").write_text("Three photos.\n")
    (tmp_path / name).write_text(table)
    for data in open_data(tmp_path), open_data(tmp_path / name), open_data(tmp_path, labels=tmp_path / name):
        assert data.labels.tolist() == [1, 0, 1]
        assert name in data.notes[0]


def test_one_hot_columns_name_the_classes_and_allow_one_a_row(tmp_path):
    np.save(tmp_path / "x.npy", np.stack([GREY] * 2))
    (tmp_path / "labels.csv").write_text("dog,cat\n0,1\n1,0\n")
    assert load_data(tmp_path / "x.npy", classes="cat,dog")[1].tolist() == [0, 1]
    (tmp_path / "labels.csv").write_text("dog,cat\n0,1\n1,1\n")
    with pytest.raises(InputError, match="line 3: one class must have 1"):
        load_data(tmp_path / "x.npy")


def test_other_lists_beside_class_folders_are_no_labels(tmp_path):
    write(tmp_path, "cat/0.png", "cat/a.png", "dog/1.png")
    (tmp_path / "labels.txt").write_text("0 dog\n1 cat\n")
    (tmp_path / "images.txt").write_text("7 cat/0.png\n8 cat/a.png\n9 dog/1.png\n")
    assert open_data(tmp_path).labels.tolist() == [0, 0, 1]


def test_the_order_of_numbered_folders_is_stated_and_can_be_changed(tmp_path):
    write(tmp_path, "1/a.png", "10/a.png", "2/a.png")
    data = open_data(tmp_path)
    assert data.labels.tolist() == [1, 10, 2]
    assert "--classes sorted" in data.notes[0] and "--classes from-1" in data.notes[0]
    assert open_data(tmp_path, classes="sorted").labels.tolist() == [0, 1, 2]
    assert open_data(tmp_path, classes="from-1").labels.tolist() == [0, 9, 1]


@pytest.mark.parametrize("name", ["a.pgm", "a.gif", "a.tga", "a.pcx"])
def test_any_photo_that_pillow_reads(tmp_path, name):
    write(tmp_path, f"0/{name}")
    np.testing.assert_array_equal(open_data(tmp_path).images[0][..., 0], GREY)


def test_tiffs_are_right_or_refused(tmp_path):
    deep = GREY.astype(np.uint16) * 257
    write(tmp_path, "0/deep.pgm", "0/deep.tif", pixels=deep)
    write(tmp_path, "0/white.tif", pixels=65535 - deep, tiffinfo={262: 0})
    for orientation, turns in (3, 2), (6, 1), (8, -1):
        for packing in "raw", "tiff_lzw":
            options = {"tiffinfo": {274: orientation}, "compression": packing}
            write(tmp_path, f"0/{packing}{orientation}.tif", pixels=np.rot90(GREY, turns), **options)
    data = open_data(tmp_path)
    np.testing.assert_array_equal(data.images[:][..., 0], [GREY] * 9)
    assert not data.notes
    write(tmp_path, "0/wide.tif", pixels=GREY.astype(np.int32))
    with pytest.raises(InputError, match=r"wide\.tif holds .*32-bit"):
        open_data(tmp_path)


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_limit_reads_only_its_images(tmp_path, name):
    images, labels = np.full((2000, 28, 28), 0.5), np.arange(2000) % 2
    np.save(tmp_path / "x.npy", images)
    np.save(tmp_path / "labels.npy", labels)
    np.savez(tmp_path / "x.npz", images=images, labels=labels)
    tracemalloc.start()
    read, _ = load_data(tmp_path / name, limit=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(read, images[:8, ..., None])
    assert peak < images.nbytes / 10
