"""The content of a message, which each API gives as text or as a list of parts."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from warmturn.dialogue import SYSTEM_ROLES, Json, Message
from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.protocol.body import Items, JsonObject
from warmturn.protocol.unsupported import unsupported_error

_TEXT = ("text", "input_text", "output_text")
_IMAGES = ("image", "image_url", "input_image")
_FILES = ("document", "file", "input_file", "input_audio")
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/json)(?:;charset=[\w-]+)?;base64,")
# Claude Code begins its system prompt with this line, which differs between requests.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")


class Part(JsonObject):
    """One part of a message's content, in any API."""

    type: str
    text: str | None = None
    refusal: str | None = None
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None  # OpenAI's name for it


Content = str | Items[Part] | None


class _DocumentSource(JsonObject):
    """The `source` of an Anthropic document."""

    type: str | None = None
    data: str | None = None
    content: Content = None


class _Document(JsonObject):
    """Anthropic's document, or OpenAI's file."""

    source: _DocumentSource = _DocumentSource()
    title: str | None = None
    context: str | None = None
    citations: Json | None = None
    filename: str | None = None
    file_data: str | None = None


def message(role: str, content: str | Sequence[Part] | None, where: str, **rest: Any) -> Message:
    """Makes a `Message` of the parts, joined by line breaks. `where` names it in errors."""
    parts = [Part(type="text", text=content)] if isinstance(content, str) else content or []
    texts = [(_text(p, role, where), p.cache_control or p.prompt_cache_breakpoint) for p in parts]
    if role in SYSTEM_ROLES and texts and (billing := _BILLING_LINE.match(texts[0][0])):
        rest_of_part = texts[0][0][billing.end() :]
        texts[:1] = [(rest_of_part, texts[0][1])] if rest_of_part else []
    breakpoints = []
    end = -1
    for text, cache_control in texts:
        end += 1 + len(text)
        breakpoints += [end] if cache_control else []
    starts = tuple(accumulate(len(text) + 1 for text, _ in texts[:-1]))
    joined = "\n".join(text for text, _ in texts)
    return Message(role, joined, breakpoints=tuple(breakpoints), part_starts=starts, **rest)


def arguments(given: Json | str | None) -> Json:
    """Parses a call's arguments, so that it renders alike however a client has serialised it."""
    if not isinstance(given, str):
        return given or {}
    try:
        return limits.load((given.strip() or "{}").encode(errors="replace"))
    except RequestError as error:
        if error.code == "limit_exceeded":
            raise
        return {"input": given}


def _text(part: Part, role: str, where: str) -> str:
    text = part.text if part.type in _TEXT else part.refusal if part.type == "refusal" else None
    if text is not None:
        return text
    if part.type == "search_result":
        return part.model_dump_json(exclude_none=True, exclude={"cache_control"})
    if part.type in _FILES and (text := _document_text(part, role, where)) is not None:
        return text
    if role == "tool" and part.type in (*_IMAGES, *_FILES):
        kind = "An image" if part.type in _IMAGES else "A file"
        return f"[{kind} was left out: this model reads only text.]"
    raise RequestError(f"{where} has a {part.type} part; only text is served", param=where)


def _document_text(part: Part, role: str, where: str) -> str | None:
    """A document's title and text, or None unless it is text that came with the request."""
    given = part.model_extra or {}
    document = _Document.of(given.get("file") or given, where)
    source = document.source
    text = None
    if source.type == "text":
        text = source.data
    elif source.type == "content":
        text = message(role, source.content, where).content
    elif document.file_data and (header := _TEXT_FILE.match(document.file_data)):
        with suppress(ValueError):
            text = base64.b64decode(document.file_data[header.end() :]).decode("utf-8-sig")
    if text is None:
        return None
    if (document.citations or {}).get("enabled"):
        raise unsupported_error(f"{where}.citations")
    return "\n".join([*filter(None, [document.title, document.filename, document.context]), text])
