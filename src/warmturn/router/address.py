"""A replica's address, as the command line gives it."""

import asyncio
import socket
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from warmturn.errors import SetupError

ROLES = ("both", "prefill", "decode")


@dataclass(frozen=True)
class ReplicaAddress:
    """Where a replica listens, its role, and where it publishes vLLM's KV events."""

    scheme: str
    host: str
    port: int
    path: str = ""
    role: str = "both"
    is_name: bool = False  # each of its addresses is a replica
    events: str | None = None  # vLLM's: a ZMQ endpoint, or a port of the same host
    replay: str | None = None

    @classmethod
    def parse(cls, text: str, role: str = "both") -> Self:
        try:
            parts = urlsplit(text.removeprefix("dns+"))
            port = parts.port
            options = dict(parse_qsl(parts.query, keep_blank_values=True))
        except ValueError as error:
            raise SetupError(f"a replica's URL is malformed: {error}") from None
        if "@" in parts.netloc:
            raise SetupError("a replica's URL cannot hold a password; give --replica-key")
        if parts.scheme not in ("http", "https") or not parts.hostname or not text.isprintable():
            raise SetupError(f"a replica must be http://HOST:PORT, or dns+http://…, not {text!r}")
        for name, value in options.items():
            is_endpoint = value.isdecimal() or (
                value.startswith(("tcp://", "ipc://")) and "*" not in value
            )
            if name not in ("events", "replay") or not is_endpoint or "events" not in options:
                raise SetupError(f"a replica takes ?events=PORT&replay=PORT, not {parts.query!r}")
        if role not in ROLES:
            raise SetupError(f"a role must be one of {', '.join(ROLES)}, not {role!r}")
        path = parts.path.rstrip("/").removesuffix("/v1")
        port = port or (443 if parts.scheme == "https" else 80)
        is_name = text.startswith("dns+")
        events = options.get("events")
        return cls(
            parts.scheme, parts.hostname, port, path, role, is_name, events, options.get("replay")
        )

    @property
    def url(self) -> str:
        return f"{'dns+' * self.is_name}{self.scheme}://{self._host}:{self.port}{self.path}"

    def endpoint(self, given: str) -> str:
        return f"tcp://{self._host}:{given}" if given.isdecimal() else given

    async def resolve(self) -> list[Self]:
        """Returns one address for each host that a DNS name stands for."""
        found = await asyncio.to_thread(socket.getaddrinfo, self.host, self.port)
        # A host with both kinds of address is one replica.
        found = [each for each in found if each[0] == socket.AF_INET] or found
        hosts = sorted({str(each[4][0]) for each in found})
        return [replace(self, host=host, is_name=False) for host in hosts]

    @property
    def _host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host
