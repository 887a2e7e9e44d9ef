"""MNIST and CIFAR-10 from their publishers, checked and cached."""

import dataclasses
import gzip
import sys
import tarfile
from pathlib import Path

import numpy as np

from jaxattack.core.cache import cache_folder
from jaxattack.data.dataset import RawData
from jaxsweep.errors import InputError

NAMES = ("mnist", "cifar10")
ADDRESSES = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/",  # the Common Visual Data Foundation
    "cifar10": "https://www.cs.toronto.edu/~kriz/",
}
SHA256 = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    "cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
}
DIGIT_NAMES = tuple("0123456789")
CIFAR10_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def read(name: str, split: str) -> RawData:
    """The "train" or "test" split of one of `NAMES`, downloaded on first use."""
    return dataclasses.replace(_mnist(split) if name == "mnist" else _cifar10(split), is_split=True)


def _mnist(split: str) -> RawData:
    def content(kind: str, header: int) -> np.ndarray:
        path = _fetch("mnist", f"{'train' if split == 'train' else 't10k'}-{kind}-ubyte.gz")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return RawData(content("images-idx3", 16).reshape(-1, 28, 28, 1), content("labels-idx1", 8), DIGIT_NAMES)


def _cifar10(split: str) -> RawData:
    """From the binary version, whose records are a label and three planes; the Python version is a pickle."""
    wanted = "data_batch_" if split == "train" else "test_batch"
    with tarfile.open(_fetch("cifar10", "cifar-10-binary.tar.gz")) as archive:
        members = (member for member in archive if wanted in member.name)
        batches = {member.name: file.read() for member in members if (file := archive.extractfile(member))}
    records = np.frombuffer(b"".join(batches[name] for name in sorted(batches)), np.uint8).reshape(-1, 3073)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return RawData(np.ascontiguousarray(images), records[:, 0], CIFAR10_NAMES)


def _fetch(name: str, file: str) -> Path:
    import pooch

    folder, address = cache_folder() / "data" / name, ADDRESSES[name] + file
    if not (folder / file).exists():
        print(f"Downloading {address}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(address, f"sha256:{SHA256[file]}", file, folder))
    except OSError as error:
        raise InputError(
            f"could not download {address} ({type(error).__name__}): put a copy in {folder}"
        ) from None
    except ValueError:
        raise InputError(f"{address} has the wrong checksum, so it was not kept") from None
