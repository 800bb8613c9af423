"""Read the entries of a folder from a web server's index page."""

import html.parser
import urllib.parse


def entries(page: str, folder: str) -> list[str]:
    """Returns the addresses below `folder` that a page gives. Those of folders end in a slash."""
    parser = _Links()
    parser.feed(page)
    parser.close()
    depth, found = folder.count("/") + 1, []
    for link in parser.links:
        # Not every server writes "./" before a name with a colon, which then looks like a scheme.
        is_relative = not link.startswith("/") and "://" not in link
        address = urllib.parse.urljoin(f"{folder}/", f"./{link}" if is_relative else link)
        parts = address.partition("#")[0].split("/")
        above, below = "/".join(parts[:depth]), "/".join(parts[depth:])
        is_below = below and urllib.parse.unquote(above) == urllib.parse.unquote(folder)
        if is_below and "?" not in below:  # Such links sort the page.
            found.append(f"{folder}/{below}")
    return list(dict.fromkeys(found))


class _Links(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.links += [value.strip() for name, value in attrs if name == "href" and value]

    def handle_data(self, data: str) -> None:
        self.links += [word for word in data.split() if word.startswith(("http://", "https://"))]
