"""Requests to a user's server, with a key from the environment, a time limit and bounded retries."""

import os

import urllib3

from dsrlhf.errors import InputError

CONNECT_SECONDS = 10
_LONGEST_PAUSE = 30
_PASSING = (408, 429, 500, 502, 503, 504, 529)


class Connections(urllib3.PoolManager):
    """Only for requests that do no harm when they are sent twice."""

    def __init__(
        self, key_variable: str, at_once: int, seconds: float, retries: int, longest_asked_pause: int = _LONGEST_PAUSE
    ) -> None:
        self._key = os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{key_variable} holds a line break or another character that no key has. Set it again.")
        super().__init__(
            maxsize=at_once,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=urllib3.Timeout(connect=CONNECT_SECONDS, read=seconds),
            retries=urllib3.Retry(
                retries,
                allowed_methods=None,
                status_forcelist=_PASSING,
                raise_on_status=False,
                backoff_factor=0.5,
                backoff_max=_LONGEST_PAUSE,
                retry_after_max=longest_asked_pause,
            ),
        )

    def without_key(self, text: str) -> str:
        """Servers quote a key that they reject. One too short to be a secret could be part of an answer."""
        text = text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
        return text.replace(self._key, "[key]") if len(self._key) > 5 else text
