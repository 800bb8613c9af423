"""Links lead somewhere, and the reference agrees with the code."""

import inspect
import re

import pytest

import crossfeed as cf
from crossfeed.cli.main import crossfeed
from tests.docs.pages import FENCED, PAGES, name_of
from tests.support import ROOT

pytestmark = pytest.mark.one_backend


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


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


def test_the_reference_has_every_name_and_its_parameters():
    text = (ROOT / "docs" / "api.md").read_text()
    documented = dict(re.findall(r"(?m)^\| `([\w.]+)(\(.*?\))?` \|", text))
    modules = {"": cf, **{f"{n}.": getattr(cf, n) for n in ("steps", "testing", "wormpose")}}
    public = {
        prefix + name: getattr(module, name)
        for prefix, module in modules.items()
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    }
    assert public.keys() - documented.keys() == set()
    order = "batch_size, drop_remainder, shuffle, seed, num_shards, shard_index"
    for name, shown in documented.items():
        found = public[name] if name in public else eval(f"cf.{name}")
        if shown:
            listed = re.findall(r"\w+", shown.replace("ORDER", order))
            real = [each for each in inspect.signature(found).parameters if each != "self"]
            assert sorted(listed) == sorted(real) or shown.endswith("...)"), name
            assert set(listed) <= set(real), name


def test_the_page_of_the_command_has_every_option():
    text = (ROOT / "docs/topics/cli.md").read_text()
    commands = [*crossfeed.commands.values(), *crossfeed.commands["cache"].commands.values()]
    options = [each.opts for command in commands for each in command.params]
    assert [
        names for names in options if names[0][0] == "-" and not any(n in text for n in names)
    ] == []
