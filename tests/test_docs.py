import inspect
import re
import shlex
import subprocess
import sys

import pytest

import bt_runtime
from bt_bench.demo import write_demo
from tests.helpers import ROOT, run

PAGES = sorted(page for folder in ("", "docs/", "devices/", "models/*/") for page in ROOT.glob(f"{folder}*.md"))
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    write_demo(folder)
    return folder


@pytest.fixture
def beside_demo(demo, tmp_path):
    (tmp_path / "demo").symlink_to(demo)
    return tmp_path


def test_the_demo_is_two_exams_of_three_series_however_often_it_is_written(demo, classifier):
    write_demo(demo)
    studies = list(classifier.predict_studies(demo / "exams"))
    assert [[len(series.slices) for series in study.series] for study in studies] == [[32] * 3] * 2


@pytest.mark.parametrize("name", EXAMPLES)
def test_python_examples_run(name, beside_demo):
    done = subprocess.run([sys.executable, "-c", EXAMPLES[name]], cwd=beside_demo, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "error" not in done.stdout


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_python_reference_has_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    arguments = inspect.signature(bt_runtime.Classifier).parameters
    assert [name for name in (*bt_runtime.__all__, *arguments) if f"`{name}`" not in page] == []


def test_every_reason_code_is_explained():
    page = (ROOT / "docs/answers.md").read_text().partition("## Reason codes")[2]
    assert [code for code in bt_runtime.ReasonCode if f"`{code}`" not in page] == []


def test_the_readmes_commands_run(beside_demo):
    lines = re.findall(r"^bt(?:-bench)? .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(lines) > 2
    for line in lines:
        done = run(*shlex.split(line, comments=True), cwd=beside_demo)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["bt", "bt-export", "bt-bench"])
def test_every_help_has_an_example(name):
    text = run(name, "--help").stdout
    commands = re.findall(r"^    ([a-z-]+)", text, re.MULTILINE) if "COMMAND" in text else ["compare"]
    assert commands
    assert all(f"example: {name} {one}" in run(name, one, "--help").stdout for one in commands)
    assert f"example: {name}" in text
