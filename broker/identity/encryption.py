"""Encrypts the tokens that other services give to people. The key is never in the database, or in a backup."""

import base64
import hmac
import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from broker.config import Config
from broker.errors import BrokerError

KEY_FILE = "encryption.key"
NONCE_BYTES = 12


class Cipher:
    """AES-GCM. A value is bound to its `place`, so that one which is copied to another's row does not open."""

    def __init__(self, config: Config) -> None:
        if config.encryption_key:
            self._secret = config.encryption_key.get_secret_value().encode()
        elif config.cluster:
            detail = "In a cluster this needs `encryption_key` in the config. Make one with `openssl rand -hex 32`."
            raise BrokerError(501, "no_encryption_key", detail)
        else:
            self._secret = _own_key(config.data_dir / KEY_FILE)

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, purpose.encode(), "sha256")

    def encrypt(self, text: str, place: str) -> str:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # Slow to import.

        nonce = secrets.token_bytes(NONCE_BYTES)
        encrypted = AESGCM(self.derive("tokens")).encrypt(nonce, text.encode(), place.encode())
        return base64.b64encode(nonce + encrypted).decode()

    def decrypt(self, stored: str, place: str) -> str | None:
        """None if it was made with another key, or for another place."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        data = base64.b64decode(stored)
        with suppress(InvalidTag):
            return (
                AESGCM(self.derive("tokens")).decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], place.encode()).decode()
            )
        return None


def _own_key(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file appears whole or not at all, and only its owner can read it.
        with NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32).encode())
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    return path.read_bytes().strip()
