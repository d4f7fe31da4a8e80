"""The errors that a user can cause, and so can mend."""


class WarmturnError(Exception):
    """The base of every error that warmturn raises on purpose."""


class SetupError(WarmturnError):
    """A model or an option cannot be served."""


class DeviceError(SetupError):
    """The device cannot serve the model, though another device might."""


class RankError(WarmturnError):
    """One of the processes of `--tensor-parallel-size` has died or hung."""


class FirstRankHungError(RankError):
    """Rank 0 has hung, and with it the engine's thread."""


class RequestError(WarmturnError):
    """One request was refused or aborted. `code` names the cause and `param` the field."""

    def __init__(self, message: str, *, code: str = "invalid_value", param: str | None = None):
        super().__init__(message)
        self.code = code
        self.param = param


class ContextFullError(RequestError):
    """Each API has its own words for this, on which clients compact their history."""

    def __init__(self, tokens: int, context: int, detail: str):
        message = f"This model's maximum context length is {context} tokens, but {detail}"
        super().__init__(message, code="context_length_exceeded", param="prompt")
        self.tokens, self.context = tokens, context
