"""Models that have a name: the bundled ones, and timm's ImageNet VGG16, downloaded on first use."""

from pathlib import Path

from jaxattack.core.cache import cache_folder
from jaxattack.models.card import CARD_FILE, WEIGHTS_FILE, Card, read_card
from jaxattack.models.storage import Weights, read_arrays, to_float, write_arrays
from jaxsweep.errors import InputError
from jaxsweep.files import write_json

IMAGENET = "imagenet-vgg16"
IMAGENET_REPOSITORY = "timm/vgg16.tv_in1k"
IMAGENET_CARD = Card(
    architecture="vgg16",
    input_shape=(224, 224, 3),
    mean=(0.485, 0.456, 0.406),
    deviation=(0.229, 0.224, 0.225),
    classes=1000,
    data="ImageNet-1k",
    notes=f"torchvision's weights, from {IMAGENET_REPOSITORY} on Hugging Face (BSD-3-Clause; 553 MB).",
)


def bundled_folder() -> Path:
    """`pretrained/`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "pretrained" if (package / "pretrained").is_dir() else package.parent / "pretrained"


def model_names() -> list[str]:
    return sorted([IMAGENET, *(card.parent.name for card in bundled_folder().glob(f"*/{CARD_FILE}"))])


def find_card(source: str) -> Card:
    """The card of a named model or of a trained folder. Downloads nothing."""
    return IMAGENET_CARD if source == IMAGENET else read_card(_folder(source))


def find_weights(source: str, prefix: str = "") -> Weights:
    """The float32 weights of a named model or of a trained folder, those of its base included."""
    base = find_card(source).base
    weights = to_float(read_arrays(_folder(source) / WEIGHTS_FILE, prefix)[0])
    return (find_weights(base, "params/features") if base else {}) | weights


def download(repository: str, name: str) -> Path:
    """A file from the Hugging Face Hub, or from its cache."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        reason = str(error).partition("\n")[0]
        raise InputError(f"can't download {name} of {repository} from Hugging Face: {reason}") from None


def _folder(source: str) -> Path:
    if source == IMAGENET:
        return _imagenet_folder()
    return bundled_folder() / source if source in model_names() else Path(source).expanduser()


def _imagenet_folder() -> Path:
    folder = cache_folder() / "models" / IMAGENET
    if not (folder / CARD_FILE).is_file():
        theirs, _ = read_arrays(download(IMAGENET_REPOSITORY, "model.safetensors"))
        write_arrays(folder / WEIGHTS_FILE, convert_timm_vgg16(theirs))
        write_json(folder / CARD_FILE, IMAGENET_CARD.model_dump())
    return folder


def convert_timm_vgg16(arrays: Weights) -> Weights:
    """Our names and layouts for timm's, where the first two dense layers are convolutions."""
    blocks = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # positions in timm's Sequential
    names = {"pre_logits.fc1": "head/dense1", "pre_logits.fc2": "head/dense2", "head.fc": "head/logits"}
    for block, positions in enumerate(blocks, 1):
        names |= {f"features.{at}": f"features/conv{block}_{layer}" for layer, at in enumerate(positions, 1)}
    weights = {}
    for theirs, ours in names.items():
        kernel = arrays[f"{theirs}.weight"]
        kernel = kernel.transpose(*range(2, kernel.ndim), 1, 0)
        flat = ours.startswith("head")
        weights[f"params/{ours}/kernel"] = kernel.reshape(-1, kernel.shape[-1]) if flat else kernel
        weights[f"params/{ours}/bias"] = arrays[f"{theirs}.bias"]
    return weights
