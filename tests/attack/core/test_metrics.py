import jax
import numpy as np
import pytest
from skimage.metrics import structural_similarity

from jaxattack.core.metrics import ssim


def reference(image, other):
    """scikit-image's map over the full image. It refuses tiny images, so those are mirrored first."""
    height, width = image.shape[:2]
    border = [(12, 12), (12, 12), (0, 0)] if min(height, width) < 11 else [(0, 0)] * 3
    pair = [np.pad(each.astype(float), border, mode="symmetric") for each in (image, other)]
    _, whole = structural_similarity(
        *pair, gaussian_weights=True, use_sample_covariance=False, data_range=1, channel_axis=-1, full=True
    )
    return whole[border[0][0] :, border[1][0] :][:height, :width].mean()


@pytest.mark.parametrize("shape", [(20, 31, 3), (2, 1, 1)])
@pytest.mark.parametrize("noise", [0, 0.01, 0.4])
def test_ssim_equals_scikit_image(shape, noise):
    draws = np.random.default_rng(0)
    image = np.clip(draws.normal(0.3, 0.4, shape), 0, 1).astype(np.float32)
    other = np.clip(image + draws.normal(0, noise, shape), 0, 1).astype(np.float32)
    assert jax.jit(ssim)(image, other) == pytest.approx(reference(image, other), abs=1e-5)
