"""Turn the URL of a file, a folder or a glob into files."""

import math
import re
import urllib.parse
from collections.abc import Collection
from typing import Any

import fsspec

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.downloads import download_all
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.names import is_hidden, is_wanted, natural_key, nothing_found
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.files.remote import RemoteFile, identity_from, is_web
from crossfeed.loaders.files.remote_calls import call, without_secrets

_SILENCE_SECONDS = 60
_HUB_KINDS = ("datasets/", "spaces/", "buckets/")

Listing = dict[str, dict[str, Any]]
"""What fsspec knows of each path."""


class RemoteFinder:
    """Finds the files of one list of URLs, which all see the same commit of a repository."""

    def __init__(self, suffixes: Collection[str], open_files: OpenFiles, remote: Remote) -> None:
        self._suffixes, self._open_files, self._remote = suffixes, open_files, remote
        self._commits: dict[tuple[str, ...], str] = {}

    def find(self, url: str) -> list[SourceFile]:
        name = without_secrets(url)
        system, path = self._connect(url)
        if url.startswith("hf://") and not path.startswith("buckets/"):
            files = call(name, lambda: self._in_repository(system, path))
        else:
            system.invalidate_cache()
            files = [
                RemoteFile(system, found, without_secrets(system.unstrip_protocol(found)))
                for found in call(name, lambda: self._list(system, path))
            ]
        if not files:
            raise nothing_found(name, self._suffixes)
        files.sort(key=lambda file: natural_key(file.name))
        by_range = files[0].serves_ranges()
        if self._remote.download or not by_range:
            return download_all(files, self._open_files, by_range)
        return list(files)

    def _connect(self, url: str) -> tuple[Any, str]:
        options = dict(self._remote.storage_options)
        # `hf://org/repo/path` means a dataset repository here; fsspec would look for a model.
        if url.startswith("hf://") and not url.removeprefix("hf://").startswith(_HUB_KINDS):
            url = url.replace("hf://", "hf://datasets/", 1)
        try:
            if url.startswith(("http://", "https://")):
                options = _with_web_defaults(url, options)
            system, path = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            raise ImportError(
                f"{error} (`pip install 'crossfeed[remote]'` has the usual ones)"
            ) from None
        return system, path

    def _in_repository(self, system: Any, path: str) -> list[RemoteFile]:
        """List the files of one commit, so that the Hub need not be asked whether they changed.

        It allows only a few such calls a second.
        """
        from huggingface_hub import HfApi

        place = system.resolve_path(path)
        key = place.repo_type, place.repo_id, place.revision
        if key not in self._commits:
            self._commits[key] = str(
                HfApi(endpoint=system.endpoint, token=system.token)
                .repo_info(place.repo_id, revision=place.revision, repo_type=place.repo_type)
                .sha
            )
        shown = path.rstrip("/").removesuffix(place.path_in_repo.rstrip("/")).rstrip("/")
        pinned = f"{place.repo_type}s/{place.repo_id}@{self._commits[key]}"
        listing = self._list(system, f"{pinned}/{place.path_in_repo}".rstrip("/"))
        return [
            RemoteFile(system, found, f"hf://{shown}{found[len(pinned) :]}", identity_from(info))
            for found, info in listing.items()
        ]

    def _list(self, system: Any, path: str) -> Listing:
        # In a web address, "?" starts the query.
        wildcard = re.match(r"[^?]*?\*" if is_web(system) else r".*?[*?\[]", path)
        try:
            info = system.info(path)
        except FileNotFoundError:
            if not wildcard:
                raise
        else:
            if not _is_folder(system, info):
                return {path: info}
            return self._below(system, path)
        top = path[: wildcard.end()].rpartition("/")[0]
        listing: Listing = {}
        matches = _web_glob(system, top, path) if is_web(system) else system.glob(path, detail=True)
        for found, info in matches.items():
            if not _is_hidden_below(top, found) or _is_hidden_below(top, path):
                listing |= self._below(system, found) if _is_folder(system, info) else {found: info}
        if not listing:
            raise FileNotFoundError(path)
        return listing

    def _below(self, system: Any, folder: str) -> Listing:
        folder = folder.rstrip("/")
        listing = _linked(system, folder) if is_web(system) else system.find(folder, detail=True)
        return {
            found: info
            for found, info in listing.items()
            if is_wanted(found.rpartition("/")[2], self._suffixes)
            and not _is_hidden_below(folder, found)
        }


def _linked(system: Any, folder: str, depth: float = math.inf) -> Listing:
    """List a web server's folder. fsspec's own walk would hide the failure of a subfolder."""
    listing: Listing = {}
    for info in system.ls(f"{folder}/", detail=True):
        found = info["name"].rstrip("/")
        if found.startswith(f"{folder}/") and not _is_hidden_below(folder, found):
            if "?" not in found:  # Such links sort the page.
                listing[info["name"]] = info
            if info["type"] == "directory" and depth > 1:
                listing |= _linked(system, found, depth - 1)
    return listing


def _web_glob(system: Any, top: str, pattern: str) -> Listing:
    depth = math.inf if "**" in pattern else pattern[len(top) :].rstrip("/").count("/")
    regex = re.compile(fsspec.utils.glob_translate(urllib.parse.unquote(pattern).rstrip("/")))
    return {
        found: info
        for found, info in _linked(system, top, depth).items()
        if regex.match(urllib.parse.unquote(found).rstrip("/"))
    }


def _is_folder(system: Any, info: dict[str, Any]) -> bool:
    """Tell whether a path is a folder, which on the web is a page whose address ends in a slash."""
    is_page = is_web(system) and info.get("url", "").endswith("/")
    return bool(info["type"] == "directory" or (is_page and info.get("mimetype") == "text/html"))


def _is_hidden_below(top: str, path: str) -> bool:
    return any(map(is_hidden, path[len(top) :].split("/")))


def _with_web_defaults(url: str, options: dict[str, Any]) -> dict[str, Any]:
    import aiohttp

    # aiohttp's own limit is five minutes in all, which would end any long download.
    silence = _SILENCE_SECONDS
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=silence, sock_read=silence)
    return {
        "encoded": "?" in url and url.isascii() and " " not in url,  # A signature covers the text.
        **options,
        "client_kwargs": {"timeout": timeout, **options.get("client_kwargs", {})},
        # Ranges of a compressed response would not be ranges of the file.
        "headers": {"Accept-Encoding": "identity", **options.get("headers", {})},
    }
