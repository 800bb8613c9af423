"""Links lead somewhere, and the reference agrees with the code."""

import functools
import inspect
import re

import pytest

import crossfeed as cf
from crossfeed.cli.main import crossfeed
from tests.docs.pages import FENCED, PAGES, name_of
from tests.support import ROOT

pytestmark = pytest.mark.one_backend

REFERENCE = (ROOT / "docs" / "api.md").resolve()


def prose(page):
    return FENCED.sub("", page.read_text())


def public_names():
    modules = {"": cf, **{f"{n}.": getattr(cf, n) for n in ("steps", "testing", "wormpose")}}
    return {
        prefix + name: getattr(module, name)
        for prefix, module in modules.items()
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }


def names_in_the_reference():
    cells = re.findall(r"(?m)^\| (`.*?) \|", REFERENCE.read_text())
    return re.findall(r"`([\w.]+)`", " ".join(cells))


@functools.cache
def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    found = {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}
    if page == REFERENCE:  # The site has a heading for each name.
        found |= {f"crossfeed.{name}" for name in names_in_the_reference()}
    return found


def links(page):
    for link in re.findall(r"\]\(((?!https://)[^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_links_lead_somewhere():
    broken = [
        f"{name_of(page)}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_linked():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert {page.resolve() for page in PAGES} - linked <= {ROOT.resolve() / "README.md"}


def test_the_reference_has_every_name():
    assert sorted(names_in_the_reference()) == sorted(public_names())


def documented():
    for name, found in public_names().items():
        yield name, found
        for method in vars(found) if inspect.isclass(found) else ():
            if method[0] != "_" and inspect.isroutine(member := getattr(found, method)):
                yield f"{name}.{method}", member


def test_every_name_has_a_docstring():
    assert [name for name, found in documented() if not inspect.getdoc(found)] == []


def test_docstrings_describe_only_parameters_that_exist():
    for name, found in documented():
        if section := re.search(r"(?m)^Args:\n((?: .*\n?)+)", inspect.getdoc(found) or ""):
            described = re.findall(r"\w+", " ".join(re.findall(r"(?m)^ {4}(\w.*?):", section[1])))
            assert set(described) <= set(inspect.signature(found).parameters), name


def test_the_page_of_the_command_has_every_option():
    text = (ROOT / "docs/topics/cli.md").read_text()
    commands = [*crossfeed.commands.values(), *crossfeed.commands["cache"].commands.values()]
    options = [each.opts for command in commands for each in command.params]
    assert [
        names for names in options if names[0][0] == "-" and not any(n in text for n in names)
    ] == []
