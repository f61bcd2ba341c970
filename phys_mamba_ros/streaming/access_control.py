"""Access control for the web viewer."""

import ipaddress
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from ..utils.errors import PhysMambaError

TOKEN_ENV_VAR = "PHYS_MAMBA_TOKEN"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def generate_token() -> str:
    return secrets.token_urlsafe(16)


class AccessPolicy:
    """Access rules for a server bound to `address`. A token is required off loopback, or if the user sets one.

    Off loopback, the token is the user's, or else `default_token`, or else a new one.
    """

    def __init__(self, address: str, default_token: str = "") -> None:
        configured_token = os.environ.get(TOKEN_ENV_VAR, "")
        if configured_token and not re.fullmatch(r"[\w-]{12,}", configured_token, re.ASCII):
            raise PhysMambaError(f"{TOKEN_ENV_VAR} must be 12 or more letters, digits, - or _")
        self.token = configured_token or ("" if is_loopback(address) else default_token or generate_token())

    def get_denial_reason(self, headers: Mapping[str, str], token: str) -> str | None:
        """Return the reason to deny a request, or None to allow it."""
        host = headers.get("Host", "")
        if headers.get("Origin", f"http://{host}").partition("://")[2] != host:
            return "Other sites may not use this page."
        if self.token:
            is_valid = secrets.compare_digest(token.encode(errors="replace"), self.token.encode())
            return None if is_valid else "Wrong or missing token. Open the full URL that was printed at start-up."
        with suppress(ValueError):  # Prevents DNS rebinding.
            if is_loopback(urlsplit(f"//{host}").hostname or ""):
                return None
        return "Open this page as localhost or 127.0.0.1."
