"""What a replica says that it is, and which model it serves."""

from dataclasses import dataclass, field
from typing import Self

from warmturn.dialogue import Json


@dataclass(frozen=True, kw_only=True)
class ReplicaIdentity:
    """A replica's software, model and numerics. A field that it has not reported is None or empty,
    and agrees with any value."""

    software: str | None = None  # such as warmturn, vllm or sglang
    names: frozenset[str] = frozenset()  # The model names that it answers to.
    root: str | None = None  # where vLLM and SGLang loaded the model from
    # Only warmturn reports the rest.
    epoch: str | None = None  # It is new at each start.
    model_digest: str | None = None  # It covers the weights, tokenizer and chat template.
    fingerprint: str | None = None  # It covers the weights, quantisation and KV dtype.
    numerics_id: str | None = None
    reuse_inexact: bool = False
    handover_key: str | None = field(default=None, repr=False)  # Needed to name a prefill worker.

    @classmethod
    def of_warmturn(cls, body: Json, operator_key: str | None) -> Self:
        """Reads a response of `/identity`."""
        return cls(
            software="warmturn",
            names=frozenset([body["model"]]),
            epoch=body["epoch"],
            model_digest=body["model_digest"],
            fingerprint=body["fingerprint"] or None,
            numerics_id=body["numerics_id"],
            reuse_inexact=body["reuse_inexact"],
            handover_key=operator_key if body["has_key"] else body["handover_key"],
        )

    @classmethod
    def of_models(cls, body: Json) -> Self:
        """Reads a response of `/v1/models`, in which any adapters come after the model itself."""
        listed = body["data"] if isinstance(body.get("data"), list) else []
        if not (cards := [each for each in listed if isinstance(each, dict) and each.get("id")]):
            return cls()
        software, root = (cards[0].get(name) for name in ("owned_by", "root"))
        return cls(
            software=str(software).lower() if software else None,
            names=frozenset(str(card["id"]) for card in cards),
            root=str(root) if root else None,
        )

    def difference(self, other: "ReplicaIdentity") -> str | None:
        """Describes how its model differs from the other's, or returns None if it is not known
        to."""
        if self.names and other.names and self.names.isdisjoint(other.names):
            return f"it serves {min(self.names)!r}, and not {min(other.names)!r}"
        if self.model_digest and other.model_digest and self.model_digest != other.model_digest:
            return "its weights, tokenizer or chat template are not those of the other replicas"
        return None

    @property
    def state_kind(self) -> tuple[str | None, str | None]:
        """Servers of one kind write the same records for the same prompt."""
        return self.fingerprint, self.numerics_id

    def takes_state_from(self, other: "ReplicaIdentity") -> bool:
        """Whether it would load the other's records, from a hand-over or from a remote tier."""
        is_exact = self.numerics_id == other.numerics_id
        return self.fingerprint == other.fingerprint and (is_exact or self.reuse_inexact)
