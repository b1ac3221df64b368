"""Logs as JSON, one object a line."""

import logging
import sys
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from index.ads import iso_time
from index.storage.urls import redact

AUDIT_FILE = "audit.log"
_STANDARD = {*logging.makeLogRecord({}).__dict__, "message", "color_message"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": iso_time(record.created), "level": record.levelname.lower(), "message": record.getMessage()}
        entry |= {key: value for key, value in record.__dict__.items() if key not in _STANDARD}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return to_json(_redacted(entry), fallback=lambda value: redact(str(value))).decode()


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(part) for part in value]
    return redact(value) if isinstance(value, str) else value


def configure_logging(root: Path) -> None:
    """Everything goes to standard error, and the audit log to the workspace's `audit.log` as well."""
    errors, audit = logging.StreamHandler(sys.stderr), logging.FileHandler(root / AUDIT_FILE, "a", "utf-8", delay=True)
    for handler in (errors, audit):
        handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[errors], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("adframe").setLevel(logging.INFO)
    logging.getLogger("adframe.audit").handlers = [audit]
