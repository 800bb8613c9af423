"""Call a remote file system with retries, and keep secrets out of names and errors."""

import hashlib
import re
import urllib.parse
from collections.abc import Callable

from crossfeed.errors import DataError, printable
from crossfeed.loaders.files.base import T, with_retries

_SCHEMES_WITH_SECRETS = ("http", "https", "ftp", "sftp", "ssh", "smb")
_URL_IN_TEXT = re.compile(r"[a-z]+://[^\s'\"]+")
_FINAL_ERRORS = (DataError, FileNotFoundError, PermissionError)


def call(name: str, attempt: Callable[[], T]) -> T:
    """Retry `attempt`. Any failure is a `FileNotFoundError`, `PermissionError` or `DataError`."""

    def translated() -> T:
        try:
            return attempt()
        except DataError:
            raise
        except Exception as error:
            plain = _plain(name, error)
        raise plain  # Out here, so that no traceback shows the client's error with its full URL.

    return with_retries(name, translated, lambda error: not isinstance(error, _FINAL_ERRORS))


def _plain(name: str, error: BaseException) -> Exception:
    # fsspec's web client reports every failure as a missing file, outages included.
    if isinstance(error, FileNotFoundError) and _is_from_web_client(error.__cause__):
        error = error.__cause__ or error
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
    text = _URL_IN_TEXT.sub(lambda url: without_secrets(url[0]), printable(error))
    kind = type(error).__name__
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(f"{name!r} does not exist, or is private.")
    # gcsfs says the last of these in a plain OSError.
    refused = isinstance(error, PermissionError) or "Credential" in kind or "Forbidden:" in text
    if refused or status in (401, 403):
        return PermissionError(
            f"Access to {name!r} was refused ({text}). Give credentials, or ask for anonymous "
            "access, with Remote(storage_options=...)."
        )
    if status == 416:
        return DataError(f"{name!r} is shorter than it was. Build the loader again.")
    if isinstance(error, TypeError | ValueError) and not isinstance(error, OSError):
        return DataError(f"{name!r} cannot be read ({text}). Check the URL and storage_options.")
    if isinstance(status, int):
        return ConnectionError(f"the server answered {status}")
    return ConnectionError(text if type(error) is ConnectionError else f"{kind} {text}".strip())


def _is_from_web_client(error: BaseException | None) -> bool:
    return isinstance(error, TimeoutError) or type(error).__module__.startswith("aiohttp")


def without_secrets(url: str) -> str:
    """Remove a URL's password and hash its query, since names reach messages and the cache."""
    if url.partition(":")[0].lower() not in _SCHEMES_WITH_SECRETS:
        return url
    parts = urllib.parse.urlsplit(url)
    query = f"?{digest(parts.query)[:8]}" if parts.query else ""
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}{query}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:32]
