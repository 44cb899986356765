"""What a program can check of the manual without a server."""

import ast
import re
import textwrap

import pytest
from typer.main import get_command

from stepstore.cli import app
from tests.support.commands import ROOT

DOCS = sorted((ROOT / "docs").rglob("*.md"))
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)
OPTIONS = {
    name: {"--help"}.union(*(each.opts + each.secondary_opts for each in command.params))
    for name, command in get_command(app).commands.items()
}

every_page = pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *DOCS], ids=lambda page: str(page.relative_to(ROOT))
)


def prose(page):
    return BLOCK.sub("", page.read_text())


def blocks(page, *languages):
    found = BLOCK.findall(page.read_text())
    return [textwrap.dedent(code) for language, code in found if language in languages]


def inline_code(page):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(page))]


def relative_links(text):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def options_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z0-9-]*", text))


@every_page
def test_links_resolve(page):
    for link in relative_links(prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@every_page
def test_python_examples_compile(page):
    for code in blocks(page, "python", "py"):
        compile(code, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@every_page
def test_commands_and_their_options_exist(page):
    lines = "\n".join(blocks(page, "sh", "console")).replace("\\\n", " ").splitlines()
    # Prose often leaves the program's name out, as in `gc --apply`.
    short = [f"stepstore {code}" for code in inline_code(page) if code.split(" ")[0] in OPTIONS]
    for line in [*lines, *inline_code(page), *short]:
        code = line.partition(" #")[0]
        for name, rest in re.findall(r"(?<![\w./=-])stepstore ([a-z][a-z-]*)([^;|&>]*)", code):
            assert name in OPTIONS, line
            assert options_in(rest) <= OPTIONS[name], line


def test_an_option_that_a_guide_names_alone_belongs_to_some_command():
    known = set().union(*OPTIONS.values())
    for page in [*(ROOT / "docs/guides").glob("*.md"), ROOT / "docs/reference/commands.md"]:
        for code in inline_code(page):
            assert not code.startswith("--") or options_in(code) <= known, (page.name, code)


def test_the_reference_lists_every_command():
    listed = {code.split()[0] for code in inline_code(ROOT / "docs/reference/commands.md")}
    assert OPTIONS.keys() <= listed


def test_the_readme_lists_every_page_once():
    table = prose(ROOT / "README.md").partition("\n## Docs\n")[2]
    assert sorted(ROOT / link for link in relative_links(table) if link.startswith("docs/")) == DOCS
