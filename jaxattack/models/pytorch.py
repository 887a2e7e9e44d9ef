"""A PyTorch module as a `Model`: exported to ONNX, imported, and compared with the original."""

import contextlib
import copy
import dataclasses
import hashlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jaxattack.core.cache import cache_folder
from jaxattack.core.model import BlackBox, Model
from jaxattack.models.onnx import load_onnx
from jaxattack.models.onnx.conventions import Conventions, pixel_scaling
from jaxsweep.errors import InputError
from jaxsweep.files import atomic

TEST_IMAGES = 3  # not the size of the exported batch, so that a size which was traced as a constant shows
TOLERANCE = 1e-3  # of the largest score: far above float32's rounding, far below a wrong layer
# Whether to use the newer exporter, and whether the batch is free. The older is ten times as quick.
ATTEMPTS = ((False, True), (True, True), (False, False))
OPSET = 18


def load_module(
    module: torch.nn.Module,
    input_shape: tuple[int, ...],
    *,
    name: str | None = None,
    file: Path | None = None,
    layout: str = "nchw",
    input_range: float = 1,
    mean: Any = None,
    deviation: Any = None,
    black_box: bool | None = None,
) -> Model | BlackBox:
    """The module in evaluation mode, on (N, H, W, C) pixels in [0, 1]. The module itself is left as it was.

    The export is kept in `file`: by default in the cache, under a digest of all that the module computes.
    The other options are those of `load_onnx`.
    """
    name, scores = name or type(module).__name__, _Scores(module)
    scaling = pixel_scaling(input_range, mean, deviation)
    sides = input_shape if layout == "nhwc" else (input_shape[2], *input_shape[:2])
    conventions = Conventions(layout, sides, False, None, *scaling, assumed_range=False)

    def as_tensor(images: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(conventions.arrange(conventions.normalise(images)), order="C"))

    def predict(images: np.ndarray) -> np.ndarray:
        with scores.evaluating():
            return scores(as_tensor(images)).reshape(len(images), -1).numpy()

    if black_box:
        return BlackBox(predict, input_shape, name=name)
    images = _test_images(input_shape)
    try:
        with _Digest(scores) as digest:
            wanted = predict(images)
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(f"{name} fails on a batch of shape {(TEST_IMAGES, *sides)}: {cause}") from error
    file = file or cache_folder() / "models" / "pytorch" / f"{digest.hexdigest()}.onnx"
    options = {"layout": layout, "input_range": input_range, "mean": mean, "deviation": deviation}

    reasons = []
    for attempt in (None, *ATTEMPTS) if file.is_file() else ATTEMPTS:
        try:
            content = attempt and _export(scores, as_tensor(images), *attempt)
            model = load_onnx(Path(name), content=content or file.read_bytes(), black_box=False, **options)
            difference = np.abs(model(images) - wanted).max()
            if not difference <= TOLERANCE * np.abs(wanted).max():
                raise InputError(f"its export's scores differ from its own by {difference:.2g}")
        except Exception as error:  # the exporters raise many kinds
            reasons += [f"{str(error) or type(error).__name__}".splitlines()[0]] * bool(attempt)
            continue
        if content:
            with atomic(file) as stored:
                stored.write(content)
        return dataclasses.replace(model, name=name, input_shape=input_shape)
    reason = reasons[0].removeprefix(f"{name}: ")
    if black_box is False:
        raise InputError(f"{name} can't be converted: {reason}")
    return BlackBox(predict, input_shape, name=f"{name} (run by PyTorch, since {reason})")


class _Scores(torch.nn.Module):
    """The module on the CPU in float32, with only its scores as the output."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        module = module.module if isinstance(module, torch.nn.DataParallel) else module
        tensors = [*module.parameters(), *module.buffers()]
        ready = all(
            one.is_cpu and (one.dtype == torch.float32 or not one.is_floating_point()) for one in tensors
        )
        self.network = module if ready else copy.deepcopy(module).to("cpu", torch.float32)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        result = self.network(images)
        result = result["logits"] if isinstance(result, dict) and "logits" in result else result
        result = result[0] if isinstance(result, tuple | list) and len(result) == 1 else result
        if not isinstance(result, torch.Tensor):
            raise InputError(
                f"the module returns a {type(result).__name__}: wrap it to return only its scores"
            )
        return result

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {part: part.training for part in self.modules()}
        try:
            with torch.no_grad():
                self.eval()
                yield
        finally:
            for part, training in modes.items():
                part.training = training


class _Digest(torch.overrides.TorchFunctionMode):
    """A digest of every call to torch and of its arguments, so that new code counts as new weights do."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._hash = hashlib.sha256(torch.__version__.encode())
        self._made: dict[int, tuple[int, Any]] = {}  # tensors by id, kept alive so that no id is used twice
        for part in module.modules():  # TorchScript's calls are not seen, so its code and weights stand in
            if isinstance(part, torch.jit.ScriptModule):
                self._hash.update(
                    repr(self._describe([getattr(part, "code", ""), *part.state_dict().values()])).encode()
                )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        described = (
            getattr(function, "__qualname__", ""),
            self._describe([args, sorted((kwargs or {}).items())]),
        )
        self._hash.update(repr(described).encode())
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self._made.setdefault(id(tensor), (len(self._made), tensor))
        return result

    def _describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._describe(item) for item in value]
        if isinstance(value, torch.Tensor) and id(value) in self._made:
            return "result", self._made[id(value)][0]
        if isinstance(value, torch.Tensor | np.ndarray):
            array = value if isinstance(value, np.ndarray) else value.detach().dequantize().numpy()
            return array.shape, hashlib.sha256(array.tobytes()).digest()
        return value

    def hexdigest(self) -> str:
        return self._hash.hexdigest()[:32]


def _test_images(shape: tuple[int, ...]) -> np.ndarray:
    """Noise over gradients of different brightness, so that the images differ at every scale."""
    generator = np.random.default_rng(0)
    slopes = generator.random((TEST_IMAGES, 1, 1, shape[2])) * np.linspace(0, 1, shape[0])[:, None, None]
    return (0.7 * slopes + 0.3 * generator.random((TEST_IMAGES, *shape))).astype(np.float32)


def _export(scores: _Scores, images: torch.Tensor, newer: bool, free_batch: bool) -> bytes:
    example, options = (images[: 1 + free_batch],), {"opset_version": OPSET, "input_names": ["images"]}
    with scores.evaluating(), _quiet():
        if newer:
            shapes = ({0: torch.export.Dim.DYNAMIC},)
            program = torch.onnx.export(
                scores, example, dynamo=True, dynamic_shapes=shapes, verbose=False, **options
            )
            return bytes(program.model_proto.SerializeToString())
        axes = {"images": {0: "batch"}} if free_batch else None
        torch.onnx.export(
            scores, example, content := io.BytesIO(), dynamo=False, dynamic_axes=axes, **options
        )
        return content.getvalue()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn and log at length; whether the export is right is checked instead."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
