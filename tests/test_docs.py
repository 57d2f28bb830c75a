import re
import shlex
import subprocess
import sys

import pytest

from bt_bench.samples import write_demo
from tests.helpers import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("models/*/*.md"), *ROOT.glob("devices/*.md")]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_python_examples_run(name, tmp_path):
    write_demo(tmp_path / "demo")
    done = subprocess.run([sys.executable, "-c", EXAMPLES[name]], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "error" not in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_commands_run(tmp_path):
    write_demo(tmp_path / "demo")
    lines = re.findall(r"^bt\b.*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(lines) > 2
    for line in lines:
        done = run(*shlex.split(line, comments=True), cwd=tmp_path)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["bt", "bt-export", "bt-bench"])
def test_every_help_has_an_example(name):
    text = run(name, "--help").stdout
    commands = re.findall(r"^    ([a-z-]+)", text, re.MULTILINE) if "COMMAND" in text else ["compare"]
    assert commands
    assert all(f"example: {name} {one}" in run(name, one, "--help").stdout for one in commands)
    assert f"example: {name}" in text
