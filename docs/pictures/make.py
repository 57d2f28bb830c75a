"""Photograph the report and the worklist of the demo's exams, for the README. It needs Chromium and the test extra."""

import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from bt_bench.demo import write_demo

HERE = Path(__file__).parent
BT = [sys.executable, "-m", "bt_runtime"]


def photograph_report(page: Page, folder: Path) -> None:
    subprocess.run([*BT, "predict", "with-mass", "--by", "study", "--report", "../report.html"], cwd=folder, check=True)
    page.set_viewport_size({"width": 1140, "height": 700})
    page.goto((folder.parent / "report.html").as_uri())
    page.locator("article").screenshot(path=HERE / "result.jpg", quality=85)


def photograph_worklist(page: Page, folder: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--watch", ".", "--spool", "../spool", "--quiet-seconds", "1", "--http-port", str(port)]
    with subprocess.Popen([*BT, "serve", *options], cwd=folder, stderr=subprocess.PIPE, text=True) as service:
        try:
            assert service.stderr
            if not any(str(port) in line for line in service.stderr):
                sys.exit("bt serve ended before it listened")
            page.set_viewport_size({"width": 860, "height": 700})
            page.goto(f"http://127.0.0.1:{port}/")
            expect(page.locator("article:has(img[src])")).to_have_count(2, timeout=60_000)
            page.wait_for_load_state("networkidle")
            page.screenshot(path=HERE / "worklist.jpg", quality=85)
        finally:
            service.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        write_demo(Path(scratch))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        photograph_report(page, Path(scratch, "exams"))
        photograph_worklist(page, Path(scratch, "exams"))


if __name__ == "__main__":
    main()
