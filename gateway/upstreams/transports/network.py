"""Which authorities an upstream's connections trust, and which proxy they go through."""

import ssl
from functools import lru_cache
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from gateway.config.models import is_loopback
from gateway.config.upstream import UpstreamSettings
from gateway.protocol.errors import Unavailable

UNTRUSTED = "its certificate is not trusted; a private authority goes in `ca_file`"


def trust_for(settings: UpstreamSettings) -> ssl.SSLContext:
    """The system's authorities, and those that ``ca_file`` holds now."""
    try:
        return _trusting(settings.ca_file.read_text("ascii", "ignore") if settings.ca_file else None)
    except (ssl.SSLError, ValueError):
        raise Unavailable(f"its `ca_file`, {settings.ca_file}, holds no PEM certificate") from None
    except OSError as error:
        raise Unavailable(f"its `ca_file`, {settings.ca_file}, cannot be read: {error.strerror}") from None


@lru_cache(64)  # Loading the system's authorities takes tens of milliseconds.
def _trusting(certificates: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if certificates is not None:
        context.load_verify_locations(cadata=certificates)
    return context


def proxy_for(settings: UpstreamSettings, url: URL) -> str | None:
    if settings.proxy or is_loopback(host := url.host or "") or proxy_bypass(host):
        return settings.proxy
    proxy = getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
