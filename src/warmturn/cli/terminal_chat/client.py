"""The requests of the terminal chat."""

import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from warmturn.bench.stream import error_text
from warmturn.dialogue import Json
from warmturn.errors import SetupError
from warmturn.http_client import (
    NETWORK_ERRORS,
    HttpClient,
    HttpResponse,
    describe_error,
    server_sent_events,
)
from warmturn.logs import printable

_TIMEOUT_S = 30


@dataclass
class ChatTurn:
    """A reply, and what the server said of its prompt. What it did not say is None."""

    id: str = ""
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    first_token_s: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    cache_report: Json | None = None

    @property
    def message(self) -> Json:
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.text} | reasoning


class ChatClient:
    """Streams chat completions from one server. Every failure is a `SetupError`."""

    def __init__(self, url: str, api_key: str | None, fields: Mapping[str, object]):
        """`fields` are added to each request."""
        self._has_key = bool(api_key)
        self._http = HttpClient(url, {"authorization": f"Bearer {api_key}"} if api_key else {})
        self._fields = fields

    async def models(self) -> list[str]:
        """The names of the server's models, of which there is at least one."""
        async with self._connected() as http:
            response = await http.fetch("/v1/models", _TIMEOUT_S)
            if response.status != 200:
                raise self._refusal(response)
            names = [str(card["id"]) for card in response.json()["data"]]
        if not names:
            raise SetupError("the server lists no model yet")
        return names

    async def reply(
        self, model: str, name: str, messages: list[Json], show: Callable[[str, str], None]
    ) -> ChatTurn:
        """Sends a turn of the conversation `name`. `show` gets each piece of reasoning and text."""
        body = {"model": model, "messages": messages, **self._fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        turn = ChatTurn()
        sent_s = time.perf_counter()
        async with (
            self._connected() as http,
            http.stream("/v1/chat/completions", body, {"x-session-affinity": name}) as response,
        ):
            if response.status != 200:
                raise self._refusal(await HttpResponse.read(response))
            async for data in server_sent_events(response.content.iter_any()):
                pieces = ("", "") if data == b"[DONE]" else _take(turn, json.loads(data))
                if any(pieces):
                    turn.first_token_s = turn.first_token_s or time.perf_counter() - sent_s
                    show(*pieces)
        if not turn.finish_reason:
            raise SetupError("the server ended the reply before it was finished")
        return turn

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[HttpClient]:
        try:
            async with self._http as http:
                yield http
        except NETWORK_ERRORS as error:
            cause = printable(describe_error(error))
            advice = "start `warmturn serve`, or check --url"
            raise SetupError(f"cannot reach the server: {cause}; {advice}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise SetupError("the answer is not that of a chat server; check --url") from error

    def _refusal(self, response: HttpResponse) -> SetupError:
        if response.status == 401:
            problem = "refused the key" if self._has_key else "needs a key"
            return SetupError(f"the server {problem}: give its --api-key")
        message = printable(error_text(response.json() or response.text))
        return SetupError(f"the server answered {response.status}: {message}")


def _take(turn: ChatTurn, event: Json) -> tuple[str, str]:
    """Adds an event to a turn, and returns its new reasoning and text."""
    if event.get("error"):
        raise SetupError(f"the reply failed: {printable(error_text(event))}")
    turn.id = event.get("id") or turn.id
    turn.cache_report = event.get("cache_report") or turn.cache_report
    if usage := event.get("usage"):
        turn.prompt_tokens = usage.get("prompt_tokens")
        turn.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    choice = (event.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    text = delta.get("content") or ""
    turn.finish_reason = choice.get("finish_reason") or turn.finish_reason
    turn.reasoning += reasoning
    turn.text += text
    return reasoning, text
