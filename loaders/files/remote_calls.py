"""Call a remote file system with retries, and keep secrets out of names and errors."""

import hashlib
import re
import urllib.parse
from collections.abc import Callable

from crossfeed.errors import DataError, printable
from crossfeed.loaders.files.base import ServerError, T, asked_pause, with_retries

_SCHEMES_WITH_SECRETS = ("http", "https", "ftp", "sftp", "ssh", "smb")
_URL_IN_TEXT = re.compile(r"[a-z]+://[^\s'\"]+")
_FINAL_ERRORS = (DataError, FileNotFoundError, PermissionError)


class RangesIgnoredError(DataError):
    """A web server answered a request for some bytes with other ones, or with the whole file."""


def call(name: str, attempt: Callable[[], T], remaining: Callable[[], int] = lambda: 0) -> T:
    """Retry `attempt`. Any failure is a `FileNotFoundError`, `PermissionError` or `DataError`."""

    def translated() -> T:
        try:
            return attempt()
        except DataError:
            raise
        except Exception as error:
            plain = _plain(name, error)
        raise plain  # Out here, so that no traceback shows the client's error with its full URL.

    return with_retries(
        name, translated, lambda error: not isinstance(error, _FINAL_ERRORS), remaining=remaining
    )


def says_not_found(error: BaseException) -> bool:
    """Tells the answer that there is no such file from a request that failed."""
    return isinstance(error, FileNotFoundError) or _status(error) == 404


def _status(error: BaseException) -> object:
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status or getattr(getattr(error, "response", None), "status_code", None)


def _plain(name: str, error: BaseException) -> Exception:
    status = _status(error)
    text = _URL_IN_TEXT.sub(lambda url: without_secrets(url[0]), printable(error))
    kind = type(error).__name__
    if says_not_found(error) or status == 410:
        return FileNotFoundError(f"{name!r} does not exist, or is private.")
    # gcsfs says the last of these in a plain OSError.
    refused = isinstance(error, PermissionError) or "Credential" in kind or "Forbidden:" in text
    pause = asked_pause(error)  # Some servers limit the rate with a 403.
    if status == 407:
        return PermissionError(
            f"The proxy refused access to {name!r}. Put its user and password in http_proxy and "
            "https_proxy, or the server in no_proxy."
        )
    if (refused or status in (401, 403)) and not pause:
        return PermissionError(
            f"Access to {name!r} was refused ({text}). Give credentials, or ask for anonymous "
            "access, with Remote(storage_options=...). A token or a signed URL may have expired."
        )
    if status == 416:
        return DataError(f"{name!r} is shorter than it was. Build the loader again.")
    if isinstance(error, TypeError | ValueError) and not isinstance(error, OSError):
        return DataError(f"{name!r} cannot be read ({text}). Check the URL and storage_options.")
    if isinstance(status, int):
        answer = ServerError(f"the server answered {status}")
        answer.pause_seconds = pause
        return answer
    return ConnectionError(text if type(error) is ConnectionError else f"{kind} {text}".strip())


def without_secrets(url: str) -> str:
    """Remove a URL's password and hash its query, since names reach messages and the cache."""
    if url.partition(":")[0].lower() not in _SCHEMES_WITH_SECRETS:
        return url
    parts = urllib.parse.urlsplit(url)
    query = f"?{digest(parts.query)[:8]}" if parts.query else ""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}{query}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
