"""The link that makes a tab a worker, and its QR code."""

from urllib.parse import urlsplit

from ...engine.errors import RequestError
from ...proto.net.addresses import Address

_MOST_LETTERS = 500


def join_link(page: str, http: Address | None, token: str) -> dict[str, str]:
    """`page` is /join as the dashboard's browser reaches it, and `http` is given if other devices may join there.

    The token is in the fragment, which a browser sends to no server.
    """
    import segno

    try:
        parts = urlsplit(page)
        is_sound = len(page) <= _MOST_LETTERS and parts.scheme in ("http", "https") and parts.hostname
        is_loopback = Address(parts.hostname or "", 0).is_loopback
    except ValueError:
        raise RequestError("`page` is not an address: reload the dashboard") from None
    if not is_sound:
        raise RequestError("`page` is not an HTTP address: reload the dashboard")
    if http and is_loopback:  # a phone cannot open localhost
        parts = parts._replace(netloc=str(http.shareable(ipv6=":" in http.host)))
    link = parts._replace(query="", fragment=f"token={token}" if token else "").geturl()
    return {"link": link, "code": segno.make_qr(link).svg_data_uri(border=4, light="#fff", omitsize=True)}
