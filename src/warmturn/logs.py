"""Sets up the log, as lines of text or as one JSON object to a line.

A record may carry figures in `extra={"fields": {...}}`. They become keys of the JSON object. The
text format leaves them out, so the message must repeat them.
"""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Literal

Level = Literal["debug", "info", "warning", "error"]
Format = Literal["text", "json"]

_handler = logging.StreamHandler()


def configure(level: Level = "info", log_format: Format = "text") -> None:
    """Writes warmturn's records from `level` up to stderr, and the web server's warnings."""
    _handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    _handler.setLevel(level.upper())
    logging.getLogger("warmturn").setLevel(level.upper())
    names = ["warmturn", "uvicorn", "asyncio"]
    if log_format == "json":  # Nothing else may write to stderr, or a collector would choke on it.
        from transformers.utils import logging as transformers_logging

        transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        logging.captureWarnings(True)
        names += ["py.warnings", "transformers", "huggingface_hub"]
    for name in names:
        logging.getLogger(name).handlers = [_handler]


def report_fatal_error(message: str) -> None:
    """Says why the command cannot go on."""
    if isinstance(_handler.formatter, _JsonFormatter):
        logging.getLogger("warmturn").error("%s", message)
    else:
        print("warmturn:", message, file=sys.stderr)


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
