"""The manual's links, its generated page, and the tutorial's commands."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

ROOT = Path(__file__).parent.parent
BESIDE_CODE = ["pytest_hwbench/**/README.md", "[bs]*/README.md", ".github/*/README.md"]
PAGES = sorted(page for place in ["*.md", "docs/*.md", *BESIDE_CODE] for page in ROOT.glob(place))


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_is_current():
    text = runpy.run_path(ROOT / "docs/generate.py")["reference"]()
    assert (ROOT / "docs/reference.md").read_text() == text, "run `python docs/generate.py`"


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_the_tutorial(project, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{name}_NAME", "test")
        monkeypatch.setenv(f"GIT_{name}_EMAIL", "test@example.com")
    failures = 0
    text = (ROOT / "docs/tutorial.md").read_text()
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if kind == "python":
            project.write("train.py", block)
        elif kind == "diff":
            subprocess.run(["git", "apply"], input=block, text=True, check=True)
        for line in block.splitlines() if kind == "console" else ():
            if line.startswith("pip ") or line.endswith("# needs a GPU"):
                continue
            done = subprocess.run(line, shell=True, capture_output=True, text=True)
            fails = line.endswith("# fails")
            assert done.returncode == fails, f"{line}\n{done.stdout}{done.stderr}"
            assert not fails or "where:   train.py:13" in done.stdout, done.stdout
            failures += fails
    assert failures == 3
    workflow = yaml.safe_load((project.path / ".github/workflows/hwbench.yml").read_text())
    assert list(workflow["jobs"]) == ["count"]
