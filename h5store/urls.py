"""Tell URLs from paths, and keep the secrets in them out of manifests and messages."""

import re

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s=]*=[^\s'\"]*")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def redact(text: str) -> str:
    """Return `text` without the user, password and query of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))
