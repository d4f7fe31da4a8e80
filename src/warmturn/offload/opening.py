"""Opens the lower tiers that the options ask for."""

import errno
import logging
import re
from dataclasses import replace
from functools import partial
from urllib.parse import parse_qs, unquote, urlsplit

from warmturn.cache.layout import StateClass
from warmturn.cache.policies.named import make_policy
from warmturn.errors import SetupError
from warmturn.offload.backends import Backend, LocalBackend
from warmturn.offload.backends.disk import BLOCK_BYTES, Disk
from warmturn.offload.backends.host import Host
from warmturn.offload.codec import RecordCodec
from warmturn.offload.folder import DiskFolder
from warmturn.offload.manager import OffloadManager
from warmturn.offload.options import TierOptions
from warmturn.offload.record import HEADER_BYTES
from warmturn.offload.tier import LocalTier, OffloadTier, TierContext
from warmturn.offload.tier_index import TierIndex
from warmturn.sizes import format_size, parse_size

log = logging.getLogger(__name__)

_REMOTE_READERS = 8  # they mostly wait
_UNWRITABLE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM)


def open_folder(options: TierOptions) -> DiskFolder | None:
    """Done before the model loads, so that a folder in use is refused at once."""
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


def open_tiers(lower: OffloadManager, options: TierOptions, folder: DiskFolder | None) -> None:
    codec, context = lower.codec, lower.context
    if not options.has_lower_tiers:
        return
    if options.host_cache is not None:
        add_local(lower, "host", Host(), parse_size(options.host_cache), options.policy)
        log.info("%s host: %s", context.title, format_size(parse_size(options.host_cache)))
    if folder:
        size_bytes = options.disk_bytes
        disk = Disk(folder, codec.fingerprint, size_bytes)
        tier = add_local(lower, "disk", disk, size_bytes, options.policy, BLOCK_BYTES)
        where, found = folder.path.parent, len(tier.present)
        size = format_size(size_bytes)
        log.info(f"{context.title} disk: {size} in %s, with {found:,} records", where)
        if others := disk.of_other_models:
            cause = f"{others:,} records are of other weights or another KV dtype, and go unused"
            tier.fault("other_model", cause, others)
    if url := options.remote_cache:
        backend = _remote(url, codec)
        lower.tiers.append(
            OffloadTier(
                "remote", backend, replace(context, secrets=_secrets(url), readers=_REMOTE_READERS)
            )
        )
        log.info("%s remote: %s", context.title, _without_secrets(url))
        _reach(lower.tiers[-1], context)


def add_local(
    lower: OffloadManager,
    name: str,
    backend: LocalBackend,
    size_bytes: int,
    policy: str,
    unit_bytes: int = 1,
) -> LocalTier:
    geometry = lower.codec.geometry

    def record_bytes(state_class: StateClass) -> int:
        page_bytes = geometry.page_bytes(state_class)
        is_stored = page_bytes and (lower.stores_windows or state_class is not StateClass.WINDOW)
        if not (is_stored or state_class is StateClass.FULL):  # empty pages still make the chain
            return 0
        return -(-(HEADER_BYTES + page_bytes) // unit_bytes) * unit_bytes

    paging, window = lower.codec.paging, geometry.layout.window
    make_shelf = partial(TierIndex, record_bytes, paging, window, size_bytes, make_policy(policy))
    lower.tiers.append(tier := LocalTier(name, backend, lower.context, make_shelf))
    return tier


def _remote(url: str, codec: RecordCodec) -> Backend:
    prefix, scheme = f"warmturn:{codec.fingerprint[:8].hex()}-", url.partition(":")[0]
    extra = "mooncake" if scheme == "mooncake" else "redis"
    try:
        if extra == "redis":
            from warmturn.offload.backends.redis import Redis

            return Redis(url, prefix)
        from warmturn.offload.backends.mooncake import Mooncake

        return Mooncake(url, prefix, codec.largest_batch_bytes)
    except ImportError as error:
        raise SetupError(f"{scheme}:// needs the extra [{extra}]: {error}") from error
    except (ValueError, TypeError):  # its message may quote part of a password
        raise SetupError("--remote-cache has a malformed address, or an unknown option") from None


def _reach(remote: OffloadTier, context: TierContext, patience_s: float = 10) -> None:
    """The server starts without it, if need be, and keeps trying."""
    remote.check()
    until_s = context.clock() + patience_s
    while remote.is_checking and context.clock() < until_s:
        context.mailbox.wait(0.1)
    remote.is_down |= remote.is_checking


def _secrets(url: str) -> list[str]:
    parts = urlsplit(url)
    given = [parts.password or "", *parse_qs(parts.query).get("password", [])]
    return [form for each in given if each for form in (each, unquote(each))]


def _without_secrets(url: str) -> str:
    """An @ past the address means a password with characters that should have been escaped."""
    scheme, _, rest = url.partition("://")
    address = re.split("[/?#]", rest)[0]
    return f"{scheme}://" + ("…" if "@" in rest[len(address) :] else address.rpartition("@")[2])
