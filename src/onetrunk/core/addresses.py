"""The addresses of servers that a config names."""

from ipaddress import ip_address

import httpx2

TOKEN_ELSEWHERE = "Run folders get shared, so put a token in the environment, as"


def check_url(token_variable: str, url: str) -> str:
    # No message repeats the URL, since it may hold a secret.
    try:
        parts = httpx2.URL(url)
        has_port = parts.port is None or 0 < parts.port < 2**16
        is_address = parts.scheme in ("http", "https") and parts.host.encode("idna") and has_port
    except (httpx2.InvalidURL, ValueError):
        is_address = False
    if not is_address or " " in url:
        raise ValueError("should be an address such as http://127.0.0.1:8000")
    if parts.userinfo or "?" in url or "#" in url:
        raise ValueError(
            f"should have no user, password or query. {TOKEN_ELSEWHERE} {token_variable}"
        )
    return url.rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
