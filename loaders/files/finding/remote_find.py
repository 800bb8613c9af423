"""Turn the URL of a file, a folder or a glob into files."""

import concurrent.futures
import math
import re
import urllib.parse
from collections.abc import Callable
from typing import Any, cast

import fsspec

from crossfeed.loaders.files.base import SourceFile
from crossfeed.loaders.files.downloads import download_all
from crossfeed.loaders.files.finding import web_pages
from crossfeed.loaders.files.finding.walk import Listing
from crossfeed.loaders.files.local import OpenFiles
from crossfeed.loaders.files.names import is_hidden, unescaped
from crossfeed.loaders.files.options import Remote
from crossfeed.loaders.files.remote import RemoteFile, identity_from, is_web
from crossfeed.loaders.files.remote_calls import call, without_secrets

_PROBES_AT_ONCE = 16
_HUB_KINDS = ("datasets/", "spaces/", "buckets/")

Infos = dict[str, dict[str, Any]]
"""What fsspec knows of each path."""


class RemoteFinder:
    """Finds the files of one list of URLs, which all see the same commit of a repository."""

    def __init__(self, open_files: OpenFiles, remote: Remote) -> None:
        self._open_files, self._remote = open_files, remote
        self._commits: dict[tuple[str, ...], str] = {}

    def list_all(self, url: str) -> Listing:
        """Lists every file that a URL leads to, and downloads none."""
        name = without_secrets(url)
        system, path = self._connect(url)
        if url.startswith("hf://") and not path.startswith("buckets/"):
            return call(name, lambda: self._in_repository(system, path))
        system.invalidate_cache()

        def file(found: str, info: Any) -> RemoteFile:
            listed = RemoteFile(system, found, without_secrets(system.unstrip_protocol(found)))
            if "size" in info:  # An index page tells only the name.
                listed.note(info)
            return listed

        return call(name, lambda: _list(system, path, file))

    def names_in(self, url: str) -> list[str]:
        system, path = self._connect(url.partition("?")[0] + "/")
        name = without_secrets(url).partition("?")[0]
        return RemoteFile(system, f"{path.rstrip('/')}/", f"{name}/").names_beside("")

    def serves_ranges(self, file: SourceFile) -> bool:
        return cast(RemoteFile, file).serves_ranges()

    def fetched(self, files: list[SourceFile]) -> list[SourceFile]:
        """Returns the listed files, with local copies where those are asked for or needed."""
        if self._remote.download:
            return self._with_copies(files, files)
        return self.readable(files)

    def fetched_alike(self, files: list[SourceFile]) -> list[SourceFile]:
        """Does as `fetched`, but asks the server about only the first of these many small files."""
        stay = not self._remote.download and self.serves_ranges(files[0])
        return files if stay else self._with_copies(files, files)

    def readable(self, files: list[SourceFile]) -> list[SourceFile]:
        """Returns the listed files, with local copies of those that cannot be read by range."""
        # Each is asked, since a server may redirect or compress only some.
        remote = [file for file in files if isinstance(file, RemoteFile)]
        with concurrent.futures.ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
            answers = zip(remote, pool.map(RemoteFile.serves_ranges, remote), strict=True)
            wanted: list[SourceFile] = [file for file, by_range in answers if not by_range]
        return self._with_copies(files, wanted)

    def _with_copies(self, files: list[SourceFile], wanted: list[SourceFile]) -> list[SourceFile]:
        remote = [file for file in wanted if isinstance(file, RemoteFile)]
        copies = {copy.name: copy for copy in download_all(remote, self._open_files)}
        return [copies.get(file.name, file) for file in files]

    def _connect(self, url: str) -> tuple[Any, str]:
        options = dict(self._remote.storage_options)
        # `hf://org/repo/path` means a dataset repository here; fsspec would look for a model.
        if url.startswith("hf://") and not url.removeprefix("hf://").startswith(_HUB_KINDS):
            url = url.replace("hf://", "hf://datasets/", 1)
        try:
            if url.startswith(("http://", "https://")):
                from crossfeed.loaders.files.web import web_file_system

                return web_file_system(url, options), url
            if url.startswith(("gs://", "gcs://")):
                from crossfeed.loaders.files.web import session_options

                options["session_kwargs"] = session_options(options.get("session_kwargs") or {})
            system, path = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            raise ImportError(
                f"{error} (`pip install 'crossfeed[remote]'` has the usual ones)"
            ) from None
        return system, path

    def _in_repository(self, system: Any, path: str) -> Listing:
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

        def file(found: str, info: Any) -> RemoteFile:
            name = f"hf://{shown}{found[len(pinned) :]}"
            return RemoteFile(system, found, name, identity_from(info))

        return _list(system, f"{pinned}/{place.path_in_repo}".rstrip("/"), file)


def _list(system: Any, path: str, file: Callable[[str, Any], RemoteFile]) -> Listing:
    # In a web address, "?" starts the query.
    wildcard = re.match(r"[^?]*?\*" if is_web(system) else r".*?[*?\[]", path)
    try:
        info = system.info(path)
    except FileNotFoundError:
        if not wildcard:
            raise
    else:
        if not _is_folder(system, info):
            return Listing(matched=[file(path, info)], is_one_file=True)
        return _list_folder(system, path.rstrip("/"), file)
    top = path[: wildcard.end()].rpartition("/")[0]
    matched: Infos = {}
    inside: Infos = {}
    matches = _web_glob(system, top, path) if is_web(system) else system.glob(path, detail=True)
    for found, info in matches.items():
        if not _is_hidden_below(top, found) or _is_hidden_below(top, path):
            if _is_folder(system, info):
                inside |= _below(system, found)
            else:
                matched[found] = info
    if not (matched or inside):
        raise FileNotFoundError(path)
    return Listing(
        [file(*each) for each in matched.items()], [file(*each) for each in inside.items()]
    )


def _list_folder(system: Any, folder: str, file: Callable[[str, Any], RemoteFile]) -> Listing:
    listing, start = Listing(folder=file(folder, {}).name), len(unescaped(folder))
    for found, info in _entries(system, folder).items():
        listed = file(found, info)
        listing.inside += [listed] * (not found.endswith("/"))
        if place := unescaped(found)[start:].lstrip("/"):
            listing.places[listed.name] = place
    return listing


def _below(system: Any, folder: str) -> Infos:
    entries = _entries(system, folder.rstrip("/"))
    return {found: info for found, info in entries.items() if not found.endswith("/")}


def _entries(system: Any, folder: str) -> Infos:
    listing = _linked(system, folder) if is_web(system) else system.find(folder, detail=True)
    return {found: info for found, info in listing.items() if not _is_hidden_below(folder, found)}


def _linked(system: Any, folder: str, depth: float = math.inf) -> Infos:
    """List a web server's folder. fsspec would miss some names, and hide a subfolder's failure."""
    listing: Infos = {}
    page = system.cat_file(f"{folder}/").decode(errors="ignore")
    for found in web_pages.entries(page, folder):
        if not _is_hidden_below(folder, found):
            is_folder = found.endswith("/")
            listing[found] = {"type": "directory" if is_folder else "file"}
            if is_folder and depth > 1:
                listing |= _linked(system, found.rstrip("/"), depth - 1)
    return listing


def _web_glob(system: Any, top: str, pattern: str) -> Infos:
    depth = math.inf if "**" in pattern else pattern[len(top) :].rstrip("/").count("/")
    regex = re.compile(fsspec.utils.glob_translate(urllib.parse.unquote(pattern).rstrip("/")))
    return {
        found: info
        for found, info in _linked(system, top, depth).items()
        if regex.match(urllib.parse.unquote(found).rstrip("/"))
    }


def _is_folder(system: Any, info: dict[str, Any]) -> bool:
    """Tell whether a path is a folder, which on the web is a page whose address ends in a slash."""
    url = info.get("url", "")
    is_page = is_web(system) and (url.endswith("/") or url.count("/") == 2)  # Or a server's root.
    return bool(info["type"] == "directory" or (is_page and info.get("mimetype") == "text/html"))


def _is_hidden_below(top: str, path: str) -> bool:
    return any(map(is_hidden, unescaped(path)[len(unescaped(top)) :].split("/")))
