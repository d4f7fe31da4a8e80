"""Chooses a back end from those in the entry point group `warmturn.kernels`."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import EntryPoint, PackageNotFoundError, distribution, entry_points

from warmturn.engine import machine
from warmturn.engine.options import EngineOptions
from warmturn.errors import SetupError
from warmturn.kernels.backend import KernelBackend
from warmturn.offload.record import MIXED

log = logging.getLogger(__name__)

GROUP = "warmturn.kernels"
_PREFERRED = ("triton", "native", "reference")  # The order in which `--kernels auto` tries them.
_NUMERICS_ID = re.compile(r"[\w.+-]{1,32}", re.ASCII)  # It goes into records' headers and names.

_Candidate = tuple[str, type[KernelBackend], str]  # A back end's name and class, and a device.


def choose_kernels(options: EngineOptions) -> KernelBackend:
    """The best back end that the options and the machine allow. The log says why a better one was
    passed over. Raises `SetupError` if none is left."""
    passed_over: list[tuple[str, SetupError]] = []
    for name, kind, device in _candidates(options):
        try:
            backend = _open(name, kind, device, options)
        except SetupError as error:
            passed_over.append((name, error))
            continue
        for other, reason in passed_over:
            log.warning("Using the %s kernels on %s, and not %s: %s", name, device, other, reason)
        return backend
    raise passed_over[0][1]


def _candidates(options: EngineOptions) -> list[_Candidate]:
    """Imports a plug-in only if it is named, or if no built-in back end takes the device."""
    device = options.device
    if options.kernels != "auto":
        kind = _load(options.kernels)
        if device not in ("auto", *kind.devices):
            raise SetupError(
                f"--kernels {options.kernels} runs only on --device {' or '.join(kind.devices)}"
            )
        return [(options.kernels, kind, kind.devices[0] if device == "auto" else device)]
    own = [(name, _load(name)) for name in _PREFERRED]
    if device == "auto":
        return [(name, kind, kind.devices[0]) for name, kind in own if kind.finds_device()]
    found = [(name, kind, device) for name, kind in own if kind.is_default_on(device)]
    if found:
        return found
    plug_ins = list(_plug_ins())
    found = [(name, kind, device) for name, kind in plug_ins if kind.is_default_on(device)]
    if not found:
        known = sorted({each for _, kind in own + plug_ins for each in kind.devices})
        raise SetupError(f"--device must be one of auto, {', '.join(known)}, not {device!r}")
    return found


def _open(
    name: str, kind: type[KernelBackend], device: str, options: EngineOptions
) -> KernelBackend:
    if options.offloads_weights and not kind.offloads_weights:
        raise SetupError(f"weight offload needs the native kernels or the triton ones, not {name}")
    if options.tensor_parallel_size > 1 and not kind.runs_ranks:
        raise SetupError(f"--tensor-parallel-size is not possible with the {name} kernels")
    threads = options.threads or machine.usable_cores()
    try:
        backend = kind(device, max(1, threads // options.tensor_parallel_size))
        numerics_id = backend.numerics_id
    except SetupError:
        raise
    except Exception as error:  # A driver can fail in any way.
        raise SetupError(f"the {name} kernels cannot start on {device}: {error!r}") from error
    if numerics_id == MIXED or not (
        isinstance(numerics_id, str) and _NUMERICS_ID.fullmatch(numerics_id)
    ):
        raise SetupError(
            f"the {name} kernels have the numerics id {numerics_id!r}, but one is 1 to 32 letters, "
            f"digits and marks of _.+-, and is not {MIXED!r}"
        )
    return backend


def _plug_ins() -> Iterator[tuple[str, type[KernelBackend]]]:
    for name in sorted(entry_points(group=GROUP).names - set(_PREFERRED)):
        try:
            yield name, _load(name)
        except SetupError as error:
            log.warning("Ignoring a plug-in: %s", error)


def _load(name: str) -> type[KernelBackend]:
    entry = _entry_point(name)
    try:
        kind = entry.load()
    except Exception as error:  # An import runs a stranger's code.
        raise SetupError(f"the {name} kernels cannot be imported: {error!r}") from error
    is_backend = isinstance(kind, type) and issubclass(kind, KernelBackend)
    if not (is_backend and getattr(kind, "devices", None)):
        raise SetupError(
            f"the {name} kernels ({entry.value}) must be a subclass of KernelBackend, with devices"
        )
    return kind  # type: ignore[no-any-return]


def _entry_point(name: str) -> EntryPoint:
    """No plug-in can take the name of a built-in back end."""
    if name in _PREFERRED:
        with suppress(PackageNotFoundError, KeyError):
            return distribution("warmturn").entry_points.select(group=GROUP)[name]
        raise SetupError(
            f"warmturn's installed metadata does not list the {name} kernels, so it is older than "
            "this code: install warmturn again, with `pip install -e .` in a checkout"
        )
    installed = entry_points(group=GROUP)
    found = installed.select(name=name)
    if not found:
        known = ", ".join(sorted(installed.names))
        raise SetupError(f"--kernels must be one of auto, {known}, not {name!r}")
    if len(found) > 1:
        values = " and ".join(sorted(each.value for each in found))
        raise SetupError(f"{values} are both named {name} in {GROUP}; uninstall one")
    return found[name]
