"""Opens the tiers that the options ask for."""

import errno
import logging
import re
from dataclasses import replace
from functools import partial
from urllib.parse import parse_qs, unquote, urlsplit

from warmturn.cache.layout import StateClass
from warmturn.cache.policies.named import make_policy
from warmturn.errors import SetupError
from warmturn.offload.backends import LocalBackend, SizedBackend, remote
from warmturn.offload.backends.disk import BLOCK_BYTES, DiskBackend
from warmturn.offload.backends.host import HostBackend
from warmturn.offload.codec import RecordCodec
from warmturn.offload.folder import DiskFolder
from warmturn.offload.options import TierOptions
from warmturn.offload.record import HEADER_BYTES
from warmturn.offload.tier import LocalTier, OffloadTier, TierContext
from warmturn.offload.tier_index import TierIndex
from warmturn.sizes import format_size, parse_size

log = logging.getLogger(__name__)

_REMOTE_READERS = 8  # They mostly wait for the network.
_FIRST_PROBE_S = 10
_UNWRITABLE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM)


def open_folder(options: TierOptions) -> DiskFolder | None:
    """Locks the disk tier's folder. Call it before the model loads, to refuse a busy one early."""
    if options.disk_dir is None or not options.has_lower_tiers:
        return None
    folder = DiskFolder(options.disk_dir)
    try:
        folder.create()
        folder.lock()
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise SetupError(f"cannot use --disk-dir {options.disk_dir}: {error}") from error
        log.warning("Cannot use --disk-dir, so nothing will be stored there: %s", error)
    return folder


def open_tiers(
    options: TierOptions,
    folder: DiskFolder | None,
    codec: RecordCodec,
    context: TierContext,
    stores_windows: bool = True,
) -> list[OffloadTier]:
    """Returns the host, disk and remote tiers, as far as there are any, in that order."""
    if not options.has_lower_tiers:
        return []
    tiers: list[OffloadTier] = []
    url = options.remote_cache
    prefix = f"warmturn:{codec.fingerprint[:8].hex()}-"
    backend = remote.connect(url, prefix, codec.largest_batch_bytes) if url else None
    if isinstance(backend, SizedBackend):
        backend.learn_sizes(codec.named_bytes)
    local = partial(local_tier, codec, context, options.policy, stores_windows)
    if options.host_cache is not None:
        size_bytes = parse_size(options.host_cache)
        tiers.append(local("host", HostBackend(), size_bytes))
        log.info("%s host: %s", context.title, format_size(size_bytes))
    if folder:
        disk = DiskBackend(folder, codec.fingerprint, options.disk_bytes)
        tiers.append(tier := local("disk", disk, options.disk_bytes, BLOCK_BYTES))
        size = format_size(options.disk_bytes)
        found = len(tier.present)
        log.info(f"{context.title} disk: {size} in %s, with {found:,} records", folder.path.parent)
        if others := disk.of_other_models:
            cause = f"{others:,} records are of other weights or another KV dtype, and go unused"
            tier.fault("other_model", cause, others)
    if url and backend:
        own = replace(context, secrets=_secrets(url), readers=_REMOTE_READERS)
        tiers.append(OffloadTier("remote", backend, own))
        log.info("%s remote: %s", context.title, _without_secrets(url))
        _await_first_probe(tiers[-1], context)
    return tiers


def local_tier(
    codec: RecordCodec,
    context: TierContext,
    policy: str,
    stores_windows: bool,
    name: str,
    backend: LocalBackend,
    size_bytes: int,
    unit_bytes: int = 1,
) -> LocalTier:
    """Makes a tier of a fixed size, in which each record takes a multiple of `unit_bytes`."""
    geometry = codec.geometry

    def record_bytes(state_class: StateClass) -> int:
        page_bytes = geometry.page_bytes(state_class)
        is_stored = page_bytes and (stores_windows or state_class is not StateClass.WINDOW)
        # A model without full KV still stores empty pages of it, since a lookup follows those.
        if not (is_stored or state_class is StateClass.FULL):
            return 0
        return -(-(HEADER_BYTES + page_bytes) // unit_bytes) * unit_bytes

    window = geometry.layout.window
    index = partial(TierIndex, record_bytes, codec.paging, window, size_bytes, make_policy(policy))
    return LocalTier(name, backend, context, index)


def _await_first_probe(tier: OffloadTier, context: TierContext) -> None:
    """If the store does not answer, the server starts without it and keeps trying."""
    tier.probe()
    until_s = context.clock() + _FIRST_PROBE_S
    while tier.is_probing and context.clock() < until_s:
        context.mailbox.wait(0.1)
    tier.is_down |= tier.is_probing


def _secrets(url: str) -> list[str]:
    parts = urlsplit(url)
    given = [parts.password or "", *parse_qs(parts.query).get("password", [])]
    return [form for each in given if each for form in (each, unquote(each))]


def _without_secrets(url: str) -> str:
    """An @ past the address means a password with characters that should have been escaped."""
    scheme, _, rest = url.partition("://")
    address = re.split("[/?#]", rest)[0]
    return f"{scheme}://" + ("…" if "@" in rest[len(address) :] else address.rpartition("@")[2])
