"""Rules for the operations of `ai.onnx.ml` that scikit-learn's linear classifiers are exported as."""

from typing import Any

import jax
import numpy as np

from jaxattack.models.onnx.tensors import Call, rule

TRANSFORMS = {"NONE": lambda scores: scores, "SOFTMAX": jax.nn.softmax, "LOGISTIC": jax.nn.sigmoid}


@rule("ai.onnx.ml.Scaler")
def _scale(call: Call, x: Any) -> Any:
    offset, scale = call.get("offset", [0]), call.get("scale", [1])
    return (x - np.array([offset], np.float32)) * np.array([scale], np.float32)


@rule("ai.onnx.ml.LinearClassifier")
def _linear_classifier(call: Call, x: Any) -> list[Any]:
    """Only the second output, the scores."""
    intercepts, transform = call.get("intercepts", []), call.get("post_transform", "NONE")
    if len(intercepts) < 2 or transform not in TRANSFORMS:
        raise call.lacks(f"{len(intercepts)} intercepts and the transform {transform}")
    weights = np.float32(call.get("coefficients")).reshape(len(intercepts), -1)
    return [None, TRANSFORMS[transform](x @ weights.T + np.array([intercepts], np.float32))]


@rule("ai.onnx.ml.Normalizer")
def _normalize(call: Call, x: Any) -> Any:
    if call.get("norm", "MAX") == "MAX":
        raise call.lacks("the norm MAX")
    length = call.xp.linalg.norm(x, int(call.get("norm")[1]), axis=-1, keepdims=True)
    return x / call.xp.where(length > 0, length, 1)
