"""The names that a server's model answers to."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.errors import RequestError, SetupError

ANY = "*"


@dataclass(frozen=True)
class ModelNames:
    """The values of `--served-model-name`."""

    listed: tuple[str, ...]
    takes_any: bool = False

    @staticmethod
    def of(model: str, given: Sequence[str]) -> "ModelNames":
        """`model` is the name if none is `given` but `*`."""
        listed = tuple(dict.fromkeys(name for name in given if name and name != ANY))
        if any(not name.isprintable() for name in listed):
            raise SetupError("--served-model-name must be printable")
        return ModelNames(listed or (model,), ANY in given)

    @property
    def main(self) -> str:
        """The name in responses and metrics, whichever one a request used."""
        return self.listed[0]

    def check(self, name: str | None) -> None:
        """Refuses a request that names another model."""
        if name and not self.takes_any and name not in self.listed:
            raise RequestError(
                f"the model {name[:200]!r} is not served here; {self.main!r} is. If the client's "
                "name is fixed, start the server with --served-model-name '*'",
                code="model_not_found",
                param="model",
            )
