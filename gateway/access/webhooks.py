"""Posts JSON to the addresses that the config names: the hook, and the webhook for approvals."""

import aiohttp
from yarl import URL

from gateway import network
from gateway.config.controls import Webhook
from gateway.protocol.codec import Json, encode
from gateway.protocol.errors import Unavailable


class WebhookFailed(Exception):
    """The message says why, and never holds the URL, which may be a secret."""


class Webhooks:
    """Owns a pool of connections to each origin that has been posted to. It outlives reloads."""

    def __init__(self) -> None:
        self._sessions: dict[URL, aiohttp.ClientSession] = {}

    async def post(self, webhook: Webhook, body: Json, limit: int) -> bytes:
        """Return the body of a 2xx answer. A redirect is a failure, since it would take the headers along."""
        try:
            url = URL(webhook.url)
            if (session := self._sessions.get(url.origin())) is None:
                session = self._sessions[url.origin()] = network.open_session(url)
            async with session.post(
                url,
                data=encode(body),
                headers={"Content-Type": "application/json", **webhook.headers},
                ssl=network.trust(webhook.ca_file) if url.scheme == "https" else True,
                timeout=aiohttp.ClientTimeout(total=webhook.timeout),
                allow_redirects=False,
            ) as response:
                if response.status // 100 != 2:
                    raise WebhookFailed(f"it answered HTTP {response.status}")
                if (answer := await network.read_body(response.content, limit)) is None:
                    raise WebhookFailed(f"its answer is larger than {limit} bytes")
                return answer
        except TimeoutError:
            raise WebhookFailed(f"it did not answer within {webhook.timeout:g} s") from None
        except aiohttp.ClientConnectorCertificateError:
            raise WebhookFailed(network.UNTRUSTED) from None
        except Unavailable as error:
            raise WebhookFailed(error.message) from None
        except (aiohttp.ClientError, ValueError) as error:
            raise WebhookFailed(f"the request failed with {type(error).__name__}") from None

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()
