"""Servers on loopback that hand out the files of a folder, as a web server, the Hub or GCS does."""

import contextlib
import hashlib
import http.client
import http.server
import json
import re
import shutil
import threading
import urllib.parse
from pathlib import Path

_running = set()


class Web(http.server.SimpleHTTPRequestHandler):
    """Its settings are on the server: see `serving`."""

    def __init__(self, request, address, server):
        with contextlib.suppress(ConnectionError):
            super().__init__(request, address, server, directory=server.folder)

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        self.fault = self.server.fault(self)
        if isinstance(self.fault, tuple):
            self.send(b"", *self.fault)
        elif isinstance(self.fault, int):
            self.send_error(self.fault)
        elif self.fault != "hang up":
            parts = urllib.parse.urlsplit(self.path)
            self.answer(urllib.parse.unquote(parts.path), dict(urllib.parse.parse_qsl(parts.query)))

    do_HEAD = do_POST = do_GET

    def answer(self, path, query):
        file = self.server.folder / path.lstrip("/")
        if not file.is_dir():
            self.send_file(file)
        elif self.command == "HEAD":
            super().do_HEAD()
        else:
            super().do_GET()

    def send_file(self, file):
        if not file.is_file():
            return self.send_error(404)
        content, status = file.read_bytes(), 200
        known = {
            "ETag": f'"{version_of(file)}"',
            "Last-Modified": self.date_time_string(file.stat().st_mtime),
            "Accept-Ranges": "bytes" if self.server.ranges else "none",
        }
        headers = {name: known[name] for name in self.server.tells if name in known}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.server.ranges and self.fault != "whole":
            start, stop = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
            if start >= stop:
                return self.send_error(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            content, status = content[start:stop], 206
        self.server.bytes_sent += len(content) * (self.command == "GET")
        return self.send(content, status, headers)

    def send(self, content, status=200, headers=None):
        self.send_response(status)
        if "Content-Length" in self.server.tells:
            self.send_header("Content-Length", len(content))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if self.fault == "cut" else content)

    def send_json(self, value, status=200, headers=None):
        headers = {"Content-Type": "application/json", **(headers or {})}
        self.send(json.dumps(value).encode(), status, headers)


class Proxy(Web):
    """Passes requests on to the servers of `serving`, and to no other."""

    def answer(self, path, query):
        url = urllib.parse.urlsplit(self.path)
        if f"http://{url.netloc}" not in _running:
            self.send_error(502)
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", url.port)) as server:
            headers = {**self.headers, "Via": "proxy"}
            server.request(self.command, "/" + self.path.split("/", 3)[3], None, headers)
            reply = server.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.read())


class Hub(Web):
    """The dataset repository org/repo. Its branch `main` is the folder as it is now."""

    def answer(self, path, query):
        route = re.fullmatch(r"(/api)?/datasets/org/repo(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        if not route:
            return self.send_json({}, 404, {"X-Error-Code": "RepoNotFound"})
        _, action, revision, inner = route.groups()
        commit = self.commit() if revision in (None, "main") else revision
        root = self.server.folder.with_name(commit)
        if not root.is_dir():
            return self.send_json({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            return self.send_file(root / inner)
        if action == "paths-info":
            form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])))
            entries = (root / path.decode() for path in form[b"paths"])
            return self.send_entries(root, filter(Path.exists, entries))
        if action != "tree":
            return self.send_json({"id": "org/repo", "sha": commit})
        if not (root / inner).is_dir():
            return self.send_json({}, 404, {"X-Error-Code": "EntryNotFound"})
        recursive = query.get("recursive", "").lower() == "true"
        return self.send_entries(root, (root / inner).glob("**/*" if recursive else "*"))

    def send_entries(self, root, entries):
        self.send_json(
            [
                {
                    "type": "file" if entry.is_file() else "directory",
                    "path": str(entry.relative_to(root)),
                    "size": entry.stat().st_size,
                    "oid": version_of(entry) if entry.is_file() else "0",
                }
                for entry in entries
            ]
        )

    def commit(self):
        files = sorted(file for file in self.server.folder.rglob("*") if file.is_file())
        commit = hashlib.sha1(repr([(file, version_of(file)) for file in files]).encode())
        snapshot = self.server.folder.with_name(commit.hexdigest())
        shutil.copytree(self.server.folder, snapshot, dirs_exist_ok=True)
        return commit.hexdigest()


class CloudStorage(Web):
    """The JSON API of Google Cloud Storage, for the bucket "data"."""

    def answer(self, path, query):
        route, folder = re.fullmatch(r".*/v1/b/data/o/?(.*)", path), self.server.folder
        if route and route[1] and query.get("alt") == "media":
            return self.send_file(folder / route[1])
        if route and route[1] and (folder / route[1]).is_file():
            return self.send_json(self.described(route[1]))
        if not route or route[1]:
            return self.send_json({"error": {"code": 404, "message": "Not Found"}}, 404)
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in (str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()):
            if name.startswith(prefix):
                first, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{first}/")
                else:
                    items.append(self.described(name))
        return self.send_json({"kind": "storage#objects", "items": items, "prefixes": [*folders]})

    def described(self, name):
        status = (self.server.folder / name).stat()
        sizes = {"size": str(status.st_size), "generation": str(status.st_ctime_ns)}
        return {"kind": "storage#object", "bucket": "data", "name": name, **sizes}


def version_of(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@contextlib.contextmanager
def serving(handler, folder):
    """Serves a folder. The server's `fault` gets each request, and may return another answer.

    That is a status, a status with headers, "hang up", "cut" for half a body, or "whole" for all
    of the file in place of a range.
    """
    folder.mkdir(exist_ok=True)
    server_class = type("Server", (http.server.ThreadingHTTPServer,), {"request_queue_size": 128})
    with server_class(("127.0.0.1", 0), handler) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
        server.ranges, server.tells = True, ["Content-Length", "ETag", "Last-Modified"]
        server.fault = lambda request: None
        server.requests, server.bytes_sent = [], 0
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        _running.add(server.url)
        try:
            yield server
        finally:
            _running.remove(server.url)
            server.shutdown()
            thread.join()
