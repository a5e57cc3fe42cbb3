"""Where a call runs: beside its committed arrays, or else on JAX's default device."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import jax

from fisherjax.core.runtime.internals import Tracer

_MOST_ENTRIES = 32  # that are looked at in one container, since a list may hold a million numbers


def chosen_device() -> Any:
    """Returns what `jax.default_device` is set to: a device, a platform's name, or None."""
    return jax.default_device.value


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu", for the work that is started or traced now."""
    return getattr(chosen := chosen_device(), "platform", chosen) or jax.default_backend()


def usable_devices() -> list[Any]:
    """Returns the local devices that work may be spread over. The default one is first."""
    chosen = chosen_device()
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def required_device(arguments: object) -> Any:
    """Returns the value for `jax.default_device` that committed arrays call for, or None."""
    for array in _committed(arguments):
        device, *others = array.devices()
        if others:  # their sharding places the work, which needs only to know the platform
            return device.platform if device.platform != platform() else None
        if device != usable_devices()[0]:
            return device
    return None


def _committed(value: object) -> Iterator[jax.Array]:
    """Yields the arrays that the user has placed. `tree.leaves` would run their classes' code."""
    if isinstance(value, tuple | list | dict):
        for entry in islice(value.values() if isinstance(value, dict) else value, _MOST_ENTRIES):
            yield from _committed(entry)
    elif isinstance(value, jax.Array) and not isinstance(value, Tracer) and value.committed:
        yield value
