"""Remote stores. `--remote-cache SCHEME://...` is served by the module `SCHEME.py` in this folder.

To add a store, write that module. It needs one function, which returns a `Backend`:

    def connect(url: str, prefix: str, largest_batch_bytes: int) -> Backend

`url` is the option's whole value. The back end must put `prefix` before every name, to keep models
apart. No call moves more than `largest_batch_bytes`. `connect` raises `ValueError` for a malformed
URL, and must not wait for the network, because the server starts even while its store is down. The
module is imported only when its scheme is used, so it may import an optional dependency.

The store must bound its own size, since the server deletes only what is damaged or cleared. The
back end must give its own I/O a time-out, or a store that hangs keeps the tier's threads. If
the store needs a record's size in order to find it, make the back end a `SizedBackend` too.
"""

import importlib
import pkgutil

from warmturn.errors import SetupError
from warmturn.offload.backends import Backend

_TLS_SCHEMES = {"rediss": "redis"}  # These are served by the module of the plain scheme.


def schemes() -> list[str]:
    """The schemes that `--remote-cache` accepts."""
    return sorted([*(module.name for module in pkgutil.iter_modules(__path__)), *_TLS_SCHEMES])


def connect(url: str, prefix: str, largest_batch_bytes: int) -> Backend:
    """Makes the back end that the URL's scheme names."""
    scheme = url.partition(":")[0]
    name = _TLS_SCHEMES.get(scheme, scheme)
    try:
        module = importlib.import_module(f"{__name__}.{name}")
        backend: Backend = module.connect(url, prefix, largest_batch_bytes)
    except ImportError as error:
        raise SetupError(f"{scheme}:// needs the extra [{name}]: {error}") from error
    except ValueError:  # The message may quote part of a password.
        raise SetupError("--remote-cache has a malformed address, or an unknown option") from None
    return backend
