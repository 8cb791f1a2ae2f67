"""Logging for both processes, as text or as one JSON object a line."""

import json
import logging
import traceback
from datetime import UTC, datetime


def configure_logging(log_format: str = "text") -> None:
    """A record's `fields`, given through `extra`, follow its message."""
    handler = logging.StreamHandler()
    is_json = log_format == "json"
    handler.setFormatter(_Json() if is_json else _Text("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(is_json)
    for package in ("pipit_model", "pipit_server"):
        logging.getLogger(package).setLevel(logging.INFO)


def trace_without_message(error: BaseException) -> str:
    """Where it happened and its type. An exception's message may quote a request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}"


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        pairs = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        return super().formatMessage(record) + pairs


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
