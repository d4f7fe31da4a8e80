"""Text to tokens and back: templates, message boundaries and streamed text."""

from importlib.metadata import version

from packaging.version import Version

from warmturn.errors import SetupError

# The package asks for less, so that installing it beside vLLM leaves vLLM's release in place.
_TRANSFORMERS = "5.27"

if Version(_found := version("transformers")).release < Version(_TRANSFORMERS).release:
    raise SetupError(
        f"running a model needs transformers {_TRANSFORMERS} or later, and this is {_found}. "
        f"Run pip install 'transformers>={_TRANSFORMERS}', but not in vLLM's environment"
    )
