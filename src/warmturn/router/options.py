"""The router's options. `docs/reference/options.md` says what each means."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from warmturn.server.access import Access
from warmturn.server.browsers import BrowserRules


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    """What `warmturn route` and `warmturn cluster` configure a router with."""

    access: Access = field(default_factory=Access, repr=False)
    browser_rules: BrowserRules = field(default_factory=BrowserRules)
    replica_key: str | None = field(default=None, repr=False)
    model: str | None = None
    chat_template: str | None = None
    model_for: Mapping[str, str] = field(default_factory=dict)  # by a served name
    chat_template_for: Mapping[str, str] = field(default_factory=dict)
    routing: str = "affinity"
    index_bytes: int = 1 << 30
    max_queued_requests: int = 4096
    trace_log: str | None = None
    explain_text: bool = False
    is_open: bool = False  # whether replicas can be added and removed without the admin key

    @property
    def table_bytes(self) -> int:
        """An eighth of `--index-size`. The replicas' indexes get four of these in all, and each
        model gets four more, so each further model adds half as much again."""
        return self.index_bytes // 8

    @property
    def operator_key(self) -> str | None:
        """The key with which the router asks replicas for their identity and their events."""
        return self.replica_key or self.access.operator_key
