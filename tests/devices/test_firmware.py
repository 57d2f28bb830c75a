import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT


def test_the_python_path_needs_no_threads_files_or_home():
    """The manual's example, on a read-only root."""
    section = (ROOT / "docs/python.md").read_text().partition("## On a device")[2]
    code = section.split("```python\n")[1].partition("```")[0]
    watching = """
import sys
touched = []
sys.addaudithook(lambda event, _: event == "open" and touched.append(event))
assert [classifier.predict(frame).label for _ in range(50)] == [result.label] * 50
assert (touched, len(os.listdir("/proc/self/task")), os.access("/", os.W_OK)) == ([], 1, False)
"""
    mounting = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -o remount,bind,ro / && exec "$@"', "-"]
    if subprocess.run([*mounting, "true"]).returncode:
        assert not os.environ.get("CI"), "CI must be able to mount in a namespace"
        pytest.skip("needs mount namespaces")
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent"}
    done = subprocess.run(
        [*mounting, sys.executable, "-c", code + watching], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
