"""Talk to web servers: through proxies, with signatures intact, and for no more than is needed."""

import asyncio
import contextlib
import string
import time
import urllib.parse
import urllib.request
from typing import Any

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from crossfeed.loaders.files.base import asked_pause
from crossfeed.loaders.files.remote_calls import RangesIgnoredError

_SILENCE_SECONDS = 60
# `python -m http.server` takes a connection for each request, and lets five wait. It drops the
# others, which TCP tries again after a second, and then ever more rarely.
_WAITING_CONNECTIONS, _RETRY_SECONDS = 5, 1.0
_VERSION_HEADERS = ("ETag", "Content-MD5", "Digest", "Last-Modified")


def web_file_system(url: str, options: dict[str, Any]) -> "WebFileSystem":
    options = {**options, **options.get(scheme := url.partition(":")[0], {})}
    options.pop(scheme, None)  # fsspec lets options be nested under their scheme.
    # aiohttp's own limit is five minutes in all, which would end any long download.
    silence = _SILENCE_SECONDS
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=silence, sock_read=silence)
    defaults = {"timeout": timeout, "requote_redirect_url": False}
    options.setdefault("encoded", "?" in url and url.isascii() and " " not in url)  # It is signed.
    options["client_kwargs"] = session_options(defaults | options.get("client_kwargs", {}))
    # Ranges of a compressed response would not be ranges of the file.
    options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
    return WebFileSystem(**options)


def session_options(given: dict[str, Any]) -> dict[str, Any]:
    """Completes the options of an aiohttp session, so that it uses the environment's proxies.

    `trust_env` would also send passwords from `.netrc`, and fail where a header has a token.
    """
    is_proxied = "trust_env" not in given and urllib.request.getproxies()
    return {"request_class": _ProxiedRequest if is_proxied else _Request, **given}


class _Request(aiohttp.ClientRequest):
    """Escapes the spaces and accents that some servers leave in a redirect, and nothing else."""

    def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
        text = urllib.parse.quote(str(url), string.punctuation, errors="surrogateescape")
        url = url if text == str(url) else yarl.URL(text, encoded=True)
        super().__init__(method, url, **options)


class _ProxiedRequest(_Request):
    """Chooses the proxy for each request, since a redirect may lead to a host in `no_proxy`."""

    def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
        proxy = None if options.get("proxy") else urllib.request.getproxies().get(url.scheme)
        if proxy and not urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
            options["proxy"] = yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
        super().__init__(method, url, **options)


class WebFileSystem(HTTPFileSystem):
    """fsspec's web client, which here never fetches a whole file unless asked to."""

    protocol = ("http", "https")  # fsspec 2025.9 names none, and would prefix "abstract://".

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._refusing_head: set[yarl.URL] = set()
        self._turns: dict[yarl.URL, asyncio.Semaphore] = {}

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """Asks with HEAD, or else for one byte. A URL that is signed for GET refuses HEAD."""
        origin, is_refused = self.encode_url(url).origin(), False
        if origin not in self._refusing_head:
            try:
                async with await self._request("HEAD", url) as reply:
                    if (info := _described(url, reply))["size"] is not None:
                        return info
            except (aiohttp.ClientError, FileNotFoundError) as error:
                if (status := getattr(error, "status", 404)) == 429 or asked_pause(error):
                    raise
                is_refused = status < 500 or status == 501
        try:
            async with await self._request("GET", url, "bytes=0-0") as reply:
                if reply.status == 206:
                    await reply.read()  # The connection can then be used again.
                    if is_refused:
                        self._refusing_head.add(origin)
                return _described(url, reply) | {"partial": reply.status == 206}
        except aiohttp.ClientResponseError as error:
            if error.status != 416:
                raise
        async with await self._request("GET", url) as reply:  # It is empty.
            return _described(url, reply)

    async def _cat_file(
        self, url: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        span = None if start is None or end is None else f"bytes={start}-{end - 1}"
        async with await self._request("GET", url, span) as reply:
            if span:
                told = reply.headers.get("Content-Range", "").removeprefix("bytes").strip(" =")
                is_whole = start == 0 and reply.content_length == end
                is_part = told.startswith(f"{start}-") if told else reply.status == 206
                if not (is_part or is_whole):
                    raise RangesIgnoredError
            return await reply.read()

    async def _request(
        self, method: str, url: str, span: str | None = None
    ) -> aiohttp.ClientResponse:
        options = {"allow_redirects": True, **self.kwargs}
        if span:
            options["headers"] = {**options["headers"], "Range": span}
        session: aiohttp.ClientSession = await self.set_session()
        target = self.encode_url(url)
        async with self._turns.get(origin := target.origin()) or contextlib.nullcontext():
            began = time.monotonic()
            reply = await session.request(method, target, **options)
        if reply.version == aiohttp.HttpVersion10 and time.monotonic() - began >= _RETRY_SECONDS:
            self._turns.setdefault(origin, asyncio.Semaphore(_WAITING_CONNECTIONS))
        if reply.status == 404:
            reply.release()
            raise FileNotFoundError(url)
        reply.raise_for_status()
        return reply


def _described(url: str, reply: aiohttp.ClientResponse) -> dict[str, Any]:
    """Returns fsspec's `info` for the whole file, of which the reply may be a part."""
    headers, size = reply.headers, reply.content_length
    info: dict[str, Any] = {name: headers[name] for name in _VERSION_HEADERS if name in headers}
    if reply.status == 206 or size is None:
        total = headers.get("Content-Range", "").rpartition("/")[2]
        size = int(total) if total.isdecimal() else None
    if reply.status == 206:
        info.pop("Content-MD5", None)  # It is that of the part.
    if headers.get("Content-Encoding", "") not in ("", "identity"):
        size = None
    if headers.get("Accept-Ranges") == "none":
        info["partial"] = False
    place = {"name": url, "url": str(reply.url), "type": "file", "mimetype": reply.content_type}
    return {**info, **place, "size": size}
