"""The Python blocks of the README and of each page in docs/ run, in order, in one namespace per page."""

import linecache
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

from cellgen.compiler import generate

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)")


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.filterwarnings("error:fuse is")
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(read(page))], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    text, module = read(page), types.ModuleType("page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in BLOCK.finditer(text):
        # Padded, so that tracebacks and cells' errors show the page's own lines.
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        monkeypatch.setitem(linecache.cache, str(page), (len(source), None, source.splitlines(True), str(page)))
        exec(compile(source, str(page), "exec"), module.__dict__)
    if page.name == "compiler.md":  # it shows what its code gives
        assert module.graph in text and module.backward in text
        kernels = generate(module.traced)["kernels.c"]
        assert all(line.strip() in kernels for line in text.split("```text")[-1].split("```")[0].splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
    assert [target for target in LINK.findall(prose) if not (page.parent / target).exists()] == []
