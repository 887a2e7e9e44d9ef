"""The device plan, and batch sizes from a compiled program's memory."""

import types

import jax
import jax.numpy as jnp
import pytest

from jaxsweep.devices import blocks_threads, device_plan, fitting_size, planned, working_bytes


@pytest.mark.parametrize(("statistics", "gibibytes"), [(None, 2), ({}, 2), ({"bytes_limit": 2**36}, 16)])
def test_an_accelerator_need_not_report_its_memory(statistics, gibibytes):
    devices = (types.SimpleNamespace(platform="gpu", memory_stats=lambda: statistics),) * 2
    assert device_plan(devices).accelerator and working_bytes(devices) == 2 * gibibytes * 2**30


def test_a_batch_is_sized_by_what_the_compiled_program_needs():
    @jax.jit
    def fused(rows):  # twenty intermediates, of which none is stored
        for _ in range(20):
            rows = jnp.sin(rows)
        return rows

    with planned(accelerator=True, memory=4 * 100 * 64):
        assert fitting_size(lambda size: fused.lower(jnp.zeros((size, 100))), 1024) == 64


def test_what_waits_for_other_threads_is_recognised():
    def blocks(function, *shape):
        return blocks_threads(jax.make_jaxpr(function)(jnp.ones(shape)))

    assert (
        blocks(jnp.linalg.cholesky, 64, 4, 4) and blocks(jnp.linalg.inv, 64, 4, 4) and blocks(jnp.fft.fft, 8)
    )
    assert not blocks(jnp.linalg.cholesky, 4, 4) and not blocks(jnp.tanh, 64, 4, 4)
