"""The worklist and the report, in a real browser."""

import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import predict, put, write_datasets
from tests.serve.box import exam
from tests.serve.peers import fetch, node, tool, until

NASTY = "<img src=x onerror=alert(1)>\u3000頭"
TOKEN = "0123456789abcdef"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"))


@pytest.fixture
def page(browser):
    """On a phone. It may ask nothing of any other machine, and no script may fail or open a dialog."""
    page, troubles = browser.new_page(viewport={"width": 360, "height": 740}), []
    local = ("http://127.0.0.1:", "blob:", "data:", "file:")
    page.on("request", lambda request: request.url.startswith(local) or troubles.append(request.url))
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("dialog", lambda event: troubles.append(event))
    yield page
    page.close()
    assert troubles == []


@pytest.fixture(scope="module")
def exams(tmp_path_factory):
    nasty = {"SpecificCharacterSet": "ISO_IR 192", "StudyDescription": NASTY}
    datasets = [
        *exam("A", AccessionNumber="CLEAR"),
        *exam("B", study="1.2.2", AccessionNumber="SLAB")[10:16],
        *exam("C", 30, study="1.2.3", AccessionNumber="ILL", **nasty),
        *exam("C", study="1.2.3", series="1.3", AccessionNumber="ILL", **nasty)[:6],
    ]
    return write_datasets(tmp_path_factory.mktemp("exams"), datasets)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_worklist(serve, pacs, page, exams, tmp_path):
    archive = pacs()
    service = serve(*node(tmp_path / "spool", "--send-to", archive.address))
    service.store(exams, write_datasets(tmp_path / "broken", exam("D", study="1.2.4", Rows=999)[:2]))
    until(lambda: len(archive.reports()) == 3 and service.health()["set_aside"] and not service.health()["unsent"])
    page.goto(service.url)
    cards = page.locator("article")
    expect(page.locator("h3")).to_contain_text(["ILL tumour", "set aside", "SLAB uncertain", "CLEAR no finding"])
    expect(cards.first).to_contain_text(" mm on FLAIR")
    assert all(text in cards.first.text_content() for text in (NASTY, "meningioma", "delivered"))
    until(lambda: cards.first.locator("img").first.evaluate("image => image.naturalWidth") == 512)
    expect(page.locator("#health")).to_contain_text("running normally")
    assert (fits(page), "Secret" in page.content()) == (True, False)

    page.get_by_label("Search").fill("slab")
    expect(page.locator("h3")).to_have_text(["SLAB uncertain"])
    page.get_by_label("Search").fill("")
    expect(cards).to_have_count(4)
    page.get_by_role("button", name="Retry").click()
    until(lambda: service.log.count("was set aside") == 2)
    cards.first.get_by_role("button", name="Seen").click()
    expect(cards).to_have_count(3)
    page.get_by_label("Show seen exams").check()
    expect(cards.last).to_contain_text("ILL")

    service.store(write_datasets(tmp_path / "more", exam("C", 30, study="1.2.3", series="1.4", AccessionNumber="ILL")))
    expect(cards.first).to_contain_text("revision 2")
    assert fetch(f"{service.url}/exams/{service.exams()[0]['key']}/seen?revision=1", method="PUT")[0] == 409
    service.kill()
    expect(page.locator("#health")).to_contain_text("doesn't answer")


def test_the_worklist_asks_for_the_token(serve, page, exams, tmp_path):
    service = serve(*node(tmp_path / "spool", "--token-file", put(tmp_path / "token", TOKEN.encode())))
    service.store(exams)
    until(lambda: service.log.count("revision 1") == 3)
    key = json.loads(fetch(f"{service.url}/exams", Authorization=f"Bearer {TOKEN}")[1])["exams"][0]["key"]
    for path in ("exams", f"exams/{key}", f"exams/{key}/images/1-0.jpg"):
        assert [fetch(f"{service.url}/{path}", Authorization=one)[0] for one in ("", f"Bearer {TOKEN}")] == [401, 200]
    page.goto(service.url)
    for token, said, count in (("x" * 16, "token is wrong", 0), (TOKEN, "running normally", 3)):
        page.get_by_label("This box needs its token").fill(token)
        page.get_by_role("button", name="Open").click()
        expect(page.locator("#health")).to_contain_text(said)
        expect(page.locator("article")).to_have_count(count)


def test_another_sites_page_can_neither_read_nor_drive_the_worklist(serve, page, exams, tmp_path):
    service = serve(*node(tmp_path / "spool"))
    service.store(exams)
    until(lambda: service.log.count("revision 1") == 3)
    address, statuses = f"{service.url}/exams/{service.exams()[0]['key']}", []
    put(tmp_path / "site/index.html", f'<iframe src="{service.url}"></iframe>'.encode())
    page.on("response", lambda response: response.url.startswith(address) and statuses.append(response.status))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}")
        site.shutdown()
    trying = """address => Promise.allSettled([
        fetch(address),
        fetch(`${address}/seen`, {method: "PUT"}),
        fetch(`${address}/retry`, {method: "POST", mode: "no-cors"}),
        Object.assign(new Image(), {src: `${address}/images/1-0.jpg`}).decode(),
    ]).then(all => all.map(one => one.status))"""
    assert page.evaluate(trying, address) == ["rejected"] * 4
    assert (set(statuses) - {403}, page.frames[1].locator("h1").filter(has_text="worklist").count()) == (set(), 0)
    assert not any(one["is_seen"] for one in service.exams())
    assert fetch(f"{address}/retry", b"", Sec_Fetch_Site="same-site")[0] == 403


def test_the_report_groups_by_study_and_can_be_filtered(page, exams, tmp_path):
    predict(exams, "--report", tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    ranks = page.locator("article:visible .status")
    expect(ranks).to_have_text(["tumour", "uncertain", "no finding"])
    expect(page.locator("#counts")).to_have_text("2 ok, 2 uncertain.")
    assert fits(page)
    page.get_by_label("Kind of answer").select_option("uncertain")
    expect(ranks).to_have_text(["uncertain"])
    page.get_by_label("Kind of answer").select_option("")
    page.get_by_label("Search").fill("study 1.2.3")
    expect(ranks).to_have_text(["tumour"])
