"""Runs each page's code in order. A block after `<!-- not run -->` needs a cluster or account."""

import re
import shlex
import sys
import types

import pytest
from helpers import ROOT

import offline_rl as orl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_a_page_s_code_runs(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "connectors").symlink_to(ROOT / "connectors")
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, vars(module))
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            if program == "offline-rl":
                status, _, error = cli(*arguments)
                assert status == 0, (line, error)
            else:
                assert (ROOT / program).is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    for module in (orl, orl.connectors, orl.testing):
        for name in module.__all__:
            assert getattr(module, name) and re.search(rf"`{name}[`(]", reference), name
