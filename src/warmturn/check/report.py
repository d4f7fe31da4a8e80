"""What a check found, as Markdown for a bug report or as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

Status = Literal["ok", "fault", "skipped"]

_LONGEST_REASON = 200


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, which is one row of the table."""

    name: str
    status: Status
    detail: str
    figures: dict[str, float] = field(default_factory=dict)  # The detail's numbers, for scripts.

    @classmethod
    def of_error(cls, name: str, status: Status, preamble: str, error: Exception) -> Self:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return cls(name, status, f"{preamble} ({reason[:_LONGEST_REASON]})")


@dataclass(frozen=True)
class CheckReport:
    """Everything that `warmturn check` prints."""

    environment: dict[str, str]
    findings: list[Finding]

    @property
    def faults(self) -> list[str]:
        return [each.name for each in self.findings if each.status == "fault"]

    def to_json(self) -> dict[str, Any]:
        checks = [asdict(each) for each in self.findings]
        return {"ok": not self.faults, "environment": self.environment, "checks": checks}

    def to_markdown(self) -> str:
        """Its columns are padded, so that it reads as well in a terminal."""
        lines = [f"- {name}: {value}" for name, value in self.environment.items()]
        rows = [("Check", "Result", "Detail"), ("-" * 12, "-" * 7, "-" * 6)]
        for each in self.findings:
            status = each.status.upper() if each.status == "fault" else each.status
            rows.append((each.name, status, each.detail.replace("|", r"\|")))
        table = [f"| {name:<12} | {status:<7} | {detail} |" for name, status, detail in rows]
        verdict = f"Faults: {', '.join(self.faults)}." if self.faults else "No fault was found."
        return "\n".join([*lines, "", *table, "", verdict])
