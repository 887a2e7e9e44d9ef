"""What each attack that sees only scores proposes, on losses whose optimum is known."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxattack as ja
from jaxattack.attacks import ATTACKS
from jaxattack.attacks.base import UNTARGETED, Goal, ScoreAttack
from jaxattack.attacks.score.one_pixel import partners
from jaxattack.attacks.score.pixels import paint

SHAPE = (12, 10, 3)
RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.uniform(0.3, 0.7, SHAPE).astype(np.float32)
SLOPES = RANDOM.normal(size=SHAPE).astype(np.float32)
PIXEL_GAINS = np.sort(np.where(SLOPES > 0, SLOPES * (1 - IMAGE), -SLOPES * IMAGE).sum(2), None)[::-1]


def goal_for(image):
    return Goal(image, jnp.int32(0), jnp.int32(UNTARGETED), jnp.float32(1), jnp.float32(0))


@functools.partial(jax.jit, static_argnames="queries")
def _search(method, slopes, seed, queries):
    goal = goal_for(jnp.asarray(IMAGE))

    def generation(state, _):
        candidates, state = method.ask(state, goal)
        changes = candidates - IMAGE[None]
        return method.tell(state, 1 - (changes * slopes[None]).sum((1, 2, 3)), goal), changes

    state = method.init(jax.random.key(seed), goal)
    size = len(jax.eval_shape(method.ask, state, goal)[0])
    return jax.lax.scan(generation, state, length=math.ceil(queries / size))[1].reshape(-1, *SHAPE)[:queries]


def search(method, slopes=SLOPES, seed=0):
    """Every change that the attack tries against a linear model, and each one's gain."""
    changes = np.asarray(_search(method, slopes, seed, method.queries))
    assert (IMAGE + changes).min() >= -1e-7 and (IMAGE + changes).max() <= 1 + 1e-7
    return changes, (changes * slopes).sum((1, 2, 3))


def extent(changed):
    """The rows and the columns that a mask (H, W) spans."""
    return tuple(np.ptp(indices) + 1 for indices in np.nonzero(changed))


def norms(changes):
    return np.linalg.norm(changes.reshape(len(changes), -1), axis=1)


def test_square_in_linf_starts_from_stripes_and_changes_one_square_a_step():
    changes, gains = search(ja.Square(0.1, math.inf, 3000))
    np.testing.assert_allclose(np.abs(changes), 0.1, atol=1e-6)
    assert np.ptp(changes[0], axis=0).max() < 1e-6
    for step, longest in ((1, 10), (100, 3), (2500, 1)):
        assert max(extent((changes[step] != changes[gains[:step].argmax()]).any(2))) <= longest
    assert gains.max() > 0.85 * 0.1 * np.abs(SLOPES).sum()


def test_square_in_l2_stays_on_the_sphere_and_climbs():
    changes, gains = search(ja.Square(0.3, 2, 2000))
    assert norms(changes).max() <= 0.3 and norms(changes).min() > 0.299
    assert gains.max() > 0.5 * 0.3 * np.linalg.norm(SLOPES)


def test_one_pixel_climbs_to_the_best_pixel_and_colour():
    rows, columns = np.mgrid[:12, :10]
    hill = np.exp(-((rows - 7) ** 2 + (columns - 3) ** 2) / 8)
    changes, gains = search(ja.OnePixel(1, 3000, population_size=40), hill[..., None] * [[[1, -1, 1]]])
    assert changes.any(3).sum((1, 2)).max() == 1
    np.testing.assert_allclose((IMAGE + changes[gains.argmax()])[7, 3], [1, 0, 1], atol=1e-6)


@pytest.mark.parametrize(("method", "share"), [(ja.SparseRS(4, 3000), 0.9), (ja.CornerSearch(4, 3000), 0.7)])
def test_pixel_attacks_near_the_best_pixels(method, share):
    changes, gains = search(method)
    assert changes.any(3).sum((1, 2)).max() == method.pixels
    assert share < gains.max() / PIXEL_GAINS[: method.pixels].sum() < 1 + 1e-5


def test_corner_search_tries_every_edit_once_if_it_can_and_else_half_the_budget():
    changes, gains = search(ja.CornerSearch(4, 3000))
    edits = 12 * 10 * 8
    assert len(np.unique(changes[:edits], axis=0)) == edits
    assert gains[:edits].max() == pytest.approx(PIXEL_GAINS[0], rel=1e-5)
    shortlisted = changes[np.argsort(-gains[:edits])[:100]].any((0, 3))
    assert not changes[edits:].any((0, 3))[~shortlisted].any()

    sizes = np.asarray(_search(ja.CornerSearch(4, 202), SLOPES, 0, 3000)).any(3).sum((1, 2))
    assert (sizes[:100] == 1).all() and np.median(sizes[100:130]) == 2 and np.median(sizes[170:200]) == 4


def test_partners_are_distinct_and_uniform():
    keys = jax.random.split(jax.random.key(0), 2400)
    drawn = np.asarray(jax.jit(jax.vmap(lambda key: partners(key, 5)))(keys))[:, :, 2]
    triples, counts = np.unique(drawn, axis=0, return_counts=True)
    assert list(map(tuple, triples)) == list(itertools.permutations([0, 1, 3, 4], 3))
    assert counts.min() > 60 and counts.max() < 140


def test_the_first_colour_for_a_pixel_wins():
    painted = jax.jit(paint)(np.zeros((2, 2, 1)), np.array([3, 4, 3]), np.array([[0.25], [1], [0.5]]))
    np.testing.assert_array_equal(painted.ravel(), [0, 0, 0, 0.25])


def test_zoo_takes_adams_first_step_on_the_probed_coordinates():
    changes, _ = search(ja.ZOO(512, probe=1e-3))
    probed = changes[:256].any(0)
    assert probed.sum() == 128
    np.testing.assert_allclose(changes[:256:2], -changes[1:256:2], atol=1e-7)
    np.testing.assert_allclose(changes[256:].mean(0), 0.01 * np.sign(SLOPES) * probed, atol=1e-4)


def test_autozoom_follows_a_smooth_gradient():
    slopes = np.broadcast_to(np.linspace(-0.02, 0.02, 12, dtype=np.float32)[:, None, None], SHAPE)
    change = search(ja.AutoZOOM(4000), slopes)[0][-2000:].mean(0)
    # ‖δ‖² − 10 · slopes·δ is least at 5 · slopes.
    assert np.linalg.norm(change - 5 * slopes) < 0.4 * np.linalg.norm(5 * slopes)


def test_patch_search_finds_a_spot_off_the_grid_and_beats_random_search():
    slopes = 0.1 * SLOPES
    slopes[4:7, 5:8] *= 10
    best = 0.5 * np.linalg.norm(slopes[4:7, 5:8])
    reached = {}
    for kind in (ja.PatchSearch, ja.RandomPatch):
        runs = [search(kind(3, 0.5), slopes, seed) for seed in range(5)]
        changes = np.concatenate([changes for changes, _ in runs])
        assert max(max(extent(change.any(2))) for change in changes) == 3
        assert norms(changes).max() <= 0.5 and np.median(norms(changes)) > 0.499
        reached[kind] = np.median([gains.max() for _, gains in runs]) / best
    assert reached[ja.PatchSearch] > max(0.95, reached[ja.RandomPatch])


def test_patch_search_keeps_looking_when_no_patch_has_an_effect():
    changes, _ = search(ja.PatchSearch(3, 0.5, 400), np.zeros(SHAPE, np.float32))
    assert np.isfinite(changes).all() and changes.any((0, 3)).mean() > 0.8


@pytest.mark.parametrize("name", [name for name in ATTACKS if issubclass(ATTACKS[name], ScoreAttack)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 33, 5)])
def test_tiny_and_narrow_images_keep_the_states_shapes(name, shape):
    method = ATTACKS[name]()
    method = method.replace(patch=3) if hasattr(method, "patch") else method

    def two_generations(goal):
        def generation(state, _):
            candidates, state = method.ask(state, goal)
            return method.tell(state, candidates.sum((1, 2, 3)), goal), candidates

        return jax.lax.scan(generation, method.init(jax.random.key(0), goal), length=2)[1]

    assert jax.eval_shape(two_generations, goal_for(np.zeros(shape, np.float32))).shape[2:] == shape
