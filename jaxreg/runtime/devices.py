"""The devices that work may use.

`jax.default_device` chooses them: a device means that one alone, and a platform's name, or no
setting, all local devices of the platform. The CPU replaces devices that lack float64.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxreg.errors import InputError

_PLATFORMS = ("cpu", "gpu")  # TPUs only emulate float64, and Apple's GPUs lack it
_DEVICE_LOCKS: dict[Any, threading.RLock] = {}
_DEFAULT_MEMORY_BYTES = 4 << 30  # for an accelerator that reports no limit


def get_default_device() -> Any:
    """Return the device on which this thread's programs run."""
    return _get_usable_devices(jax.config.jax_default_device)[0]


def get_accelerators() -> tuple[Any, ...]:
    """Return the accelerators that may share this thread's work, or none on the CPU."""
    devices = _get_usable_devices(jax.config.jax_default_device)
    return devices if is_accelerator(devices[0]) else ()


def is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def use_float64_device() -> AbstractContextManager:
    """Return a context in which JAX's default device is one that jaxreg can use."""
    target = jax.config.jax_default_device
    is_usable = _has_float64(_list_devices(target)[0])
    return nullcontext() if is_usable else jax.default_device(get_default_device())


@contextmanager
def reserve_accelerator(inputs: Any) -> Iterator[None]:
    """Wait for the transfer of `inputs`, then for exclusive use of this thread's accelerator.

    Loops that shared a device would end together, and leave it idle while the host collects them.
    """
    if not is_accelerator(device := get_default_device()):
        yield
        return
    jax.block_until_ready(inputs)
    with _DEVICE_LOCKS.setdefault(device, threading.RLock()):
        yield


def get_memory_limit() -> int:
    """Return the bytes that JAX may use on each accelerator.

    It is the smallest limit on the platform, not the free memory, so that programs keep their
    sizes from one call and one device to the next.
    """
    return _get_min_memory(get_default_device().platform)


def has_platform(platform: str) -> bool:
    try:
        return platform in _PLATFORMS and bool(_get_usable_devices(platform))
    except RuntimeError:  # not installed, or left out by JAX_PLATFORMS
        return False


def describe_current_devices() -> str:
    devices = get_accelerators()
    if len(devices) > 1:
        return f"{len(devices)} × {devices[0].device_kind}"
    device = get_default_device()
    has_peers = len(_get_usable_devices(device.platform)) > 1
    return f"{device.device_kind} {device.id}" if has_peers else device.device_kind


def resolve_targets(requested: Any) -> list[Any]:
    """Return values for `jax.default_device`, from the platforms and devices `requested`."""
    if requested is None:
        return list(filter(has_platform, _PLATFORMS))
    targets = list(requested) if isinstance(requested, list | tuple) else [requested]
    for target in targets or [requested]:
        if not (isinstance(target, jax.Device) or has_platform(target)):
            raise InputError(
                "devices takes a jax.Device or a platform available to JAX "
                f"({', '.join(map(repr, resolve_targets(None)))}), not {target!r}."
            )
        if isinstance(target, jax.Device) and not _has_float64(target):
            raise InputError(f"devices includes {target!r}, which does not support float64.")
    return list(dict.fromkeys(targets))


class DeviceCopies:
    """A pytree that is sent to each device once, when it is first needed there."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build, self._copies = build, dict[Any, Any]()

    def get_local_copy(self) -> Any:
        if (device := get_default_device()) not in self._copies:
            self._copies[device] = jax.device_put(self._build())
        return self._copies[device]


class DeviceBlocks:
    """The blocks of one data set, assigned to the accelerators round-robin.

    If `total_bytes` is given and under half of their memory, blocks stay there between calls.
    """

    def __init__(self, total_bytes: int | None) -> None:
        self._devices = get_accelerators()
        memory = len(self._devices) * get_memory_limit() if self._devices else 0
        self._blocks: dict[int, Any] | None = {} if 0 < 2 * (total_bytes or 0) < memory else None

    def run(self, function: Callable[[Any], Any], index: int, build: Callable[[], Any]) -> Any:
        """Return `function(build())` on the device of block `index`, building it only if needed."""
        devices, blocks = self._devices, self._blocks
        with jax.default_device(devices[index % len(devices)]) if devices else nullcontext():
            if blocks is None:
                return function(build())
            if index not in blocks:
                blocks[index] = jax.device_put(build())
            return function(blocks[index])


@cache
def _get_usable_devices(target: Any) -> tuple[Any, ...]:
    requested = _list_devices(target)
    if _has_float64(requested[0]):
        return requested
    try:
        return _list_devices("cpu")
    except RuntimeError:
        raise InputError(
            f"jaxreg computes in float64, which the device {requested[0].device_kind!r} does not "
            "support, and JAX has no CPU backend. Add cpu to JAX_PLATFORMS."
        ) from None


@cache
def _has_float64(device: Any) -> bool:
    """A transfer shows whether a GPU has the type, and needs no compilation."""
    if device.platform != "gpu":
        return device.platform in _PLATFORMS
    value = np.nextafter(np.ones(1), 2)
    try:
        with jax.enable_x64(True), jax.transfer_guard("allow"), jax.ensure_compile_time_eval():
            return np.array_equal(jax.device_put(value, device), value)
    except RuntimeError as error:
        return "RESOURCE_EXHAUSTED" in str(error)


@cache
def _list_devices(target: Any) -> tuple[Any, ...]:
    return tuple(jax.local_devices(backend=target)) if isinstance(target, str | None) else (target,)


@cache
def _get_min_memory(platform: str) -> int:
    reports = (device.memory_stats() or {} for device in _get_usable_devices(platform))
    return min(report.get("bytes_limit") or _DEFAULT_MEMORY_BYTES for report in reports)
