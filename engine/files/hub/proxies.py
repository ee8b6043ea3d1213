"""The proxy variables, as the Hub client's HTTP library needs them."""

import os

from ...errors import ModelError

_VARIABLES = ("all_proxy", "https_proxy", "http_proxy")
_SCHEMES = ("http", "https", "socks5", "socks5h")


def check_proxies() -> None:
    """The library refuses to start for one variable that it cannot use, even if another one applies."""
    for name in [name for name in os.environ if name.lower() in _VARIABLES]:
        scheme, has_scheme, rest = os.environ[name].partition("://")
        if has_scheme and scheme.lower() == "socks":  # as GNOME and others spell it
            os.environ[name] = f"socks5://{rest}"
        elif has_scheme and scheme.lower() not in _SCHEMES:
            raise ModelError(f"{name} names a {scheme[:20]} proxy, which cannot be used: give socks5:// or http://")
