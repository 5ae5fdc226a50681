"""Reads text files as users' editors save them."""

import json
from pathlib import Path
from typing import Any

import webencodings

from gpu.errors import UserError


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 with a byte-order mark, and turns any line endings into newlines."""
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8; save the file as UTF-8") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    """Reads a JSON object from a file. A missing file gives an empty one."""
    if not path.exists():
        return {}
    try:
        document = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold a JSON object")
    return document
