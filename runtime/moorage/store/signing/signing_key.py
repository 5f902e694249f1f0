"""The Ed25519 key that signs checkpoints. Public keys and signatures are written in hex.

`cryptography` is imported only on use, so that clients and other commands start without it.
"""

import contextlib
import os
from pathlib import Path

from moorage.store.errors import LogError
from moorage_protocol.format.text_files import decode_text
from moorage_protocol.payloads.payload_store import write_whole


class SigningKey:
    def __init__(self, path: Path) -> None:
        """Read the key at `path`, after making one if there is none."""
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization as forms
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        try:
            if not path.exists():
                made = Ed25519PrivateKey.generate().private_bytes(
                    forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
                )
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):  # Another cluster shares it.
                    write_whole(path, made, os.link)
            key = forms.load_pem_private_key(
                decode_text(path.read_bytes(), "replace").encode(), None
            )
        except OSError as error:
            raise LogError(f"cannot use the signing key {path}: {error.strerror}") from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise LogError(
                f"{path} is not an Ed25519 private key in PEM without a password. Restore it, or "
                "move it away to have a new key made, which auditors must then be given."
            )
        self._key = key
        self.public = key.public_key().public_bytes_raw().hex()

    def sign(self, message: bytes) -> str:
        return self._key.sign(message).hex()


def is_signed(message: bytes, signature: str, public: str) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(public))
        key.verify(bytes.fromhex(signature), message)
    except (InvalidSignature, ValueError):
        return False
    return True
