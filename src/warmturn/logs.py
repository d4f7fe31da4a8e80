"""Sets up the log, as lines of text or as one JSON object to a line.

A record may carry figures in `extra={"fields": {...}}`. They become keys of the JSON object. The
text format leaves them out, so the message must repeat them.
"""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

_handler = logging.StreamHandler()


def configure(level: Level = "info", log_format: Format = "text") -> None:
    """Sends warmturn's records from `level` up to stderr, with any library's warnings."""
    _handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    _handler.setLevel(level.upper())
    logging.getLogger().addHandler(_handler)
    logging.getLogger("warmturn").setLevel(level.upper())
    logging.captureWarnings(True)


def printable(text: str) -> str:
    """Escapes whatever could end a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        return f"{time} {record.levelname:7} {printable(record.message.rstrip())}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
