"""Authenticated encryption for what the gateway stores, and for what it hands out to be given back."""

import base64
import fcntl
import hashlib
import os
import secrets
from pathlib import Path

from joserfc import jwe
from joserfc.errors import JoseError
from joserfc.jwk import OctKey

from gateway.store.files import keep_out_of_git, write_private

# Unlike AES-GCM, this mode stays safe however many values anonymous clients make us encrypt.
_HEADER = {"alg": "dir", "enc": "A256CBC-HS512"}
_REGISTRY = jwe.JWERegistry(algorithms=list(_HEADER.values()))
_REGISTRY.max_ciphertext_length = 4 * 2**20
# These are what joserfc raises for text that has a part of the wrong shape.
_MALFORMED = (JoseError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Cipher:
    """Turns bytes into a compact JWE that opens only with the same secret and for the same purpose.

    The purpose is part of the authenticated header. So a refresh token is never taken for an access
    token, and a record that is copied under another person's name does not open.
    """

    def __init__(self, secret: str) -> None:
        self._key = OctKey.import_key(hashlib.sha512(secret.encode()).digest())

    def encrypt(self, purpose: str, data: bytes) -> str:
        return jwe.encrypt_compact({**_HEADER, "typ": _label(purpose)}, data, self._key, registry=_REGISTRY)

    def decrypt(self, purpose: str, text: str) -> bytes | None:
        try:
            opened = jwe.decrypt_compact(text, self._key, registry=_REGISTRY)
        except _MALFORMED:
            return None
        return opened.plaintext if opened.protected.get("typ") == _label(purpose) else None


def _label(purpose: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(purpose.encode()).digest()[:18]).decode()


def secret_in(path: Path) -> str:
    """Read the secret from its file, which the first process to need it makes."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if not path.exists():
            keep_out_of_git(path)
            write_private(path, f"{secrets.token_hex(32)}\n".encode())
        return path.read_text("ascii", "replace").strip()
    finally:
        os.close(folder)
