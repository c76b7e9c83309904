"""The status page, in a real Chromium."""

import shutil
import signal
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import requests
from playwright.sync_api import expect, sync_playwright
from support import PROMPTS, generating, ranks_under, serving

from rollout import SamplingParams, SyncError
from trainer_bridge import RolloutClient

pytestmark = pytest.mark.browser

KEY, MARKUP = "a-secret-key", "<img src=x onerror=alert(1)><b>bold</b>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=30_000)


@contextmanager
def browser_page():
    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on PATH"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        yield browser.new_page(viewport={"width": 1200, "height": 860})


@pytest.fixture
def page():
    errors = []
    with browser_page() as page:
        page.urls = []
        page.on("request", lambda request: page.urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or errors.append(line.text))
        yield page
    assert not errors


def tile(page, name):
    return page.locator("#tiles div", has_text=name).locator("b")


def test_it_follows_a_run_and_keeps_text_as_text(page, tiny_folder, model):
    flags = ["--device", "cpu", "--served-model-name", MARKUP, "--max-running", 8]
    with serving(tiny_folder, *flags) as server, RolloutClient(server.url) as client:
        page.goto(server.url)
        expect(page.locator("#state")).to_have_text("Idle")
        expect(page.locator("h1")).to_have_text(MARKUP)
        client.generate(PROMPTS, SamplingParams(n=2, max_tokens=7, ignore_eos=True))
        expect(page.locator("#lengths")).to_contain_text("Last 6 samples: median 7")
        expect(page.locator("#cut_off")).to_have_text("100%")
        expect(page.locator("#equal_groups")).to_have_text("0%")
        page.locator("#read").click()
        expect(page.locator("#group pre")).to_have_count(3)
        with generating(client, [[7] * 2048], SamplingParams(n=100, ignore_eos=True)):
            expect(page.locator("#state")).to_have_text("Generating")
            client.update_weights(model, version=41)
            client.pause()
            expect(page.locator("#state")).to_have_text("Paused")
            status = client.status()
            expect(tile(page, "Running")).to_have_text(f"{status.running} / {status.waiting}")
            assert float(tile(page, "Prefix sharing").inner_text().rstrip("×")) > 1
            expect(tile(page, "Weight version")).to_have_text("41")
            expect(page.locator("#changed_weights")).to_have_text("0%")
        sync_id = requests.post(f"{server.url}/sync/begin", json={}, timeout=20).json()["sync_id"]
        requests.post(f"{server.url}/sync/commit", json={"sync_id": sync_id}, timeout=20)
        requests.post(f"{server.url}/sync/from_disk", json={"folder": f"{tiny_folder}/{MARKUP}"}, timeout=20)
        expect(page.locator("#syncs")).to_contain_text(f"{MARKUP} is not a folder")
        group = {"version": 1, "prompt": MARKUP, "samples": [{"text": MARKUP, "tokens": 1, "reason": "stop"}]}
        page.route("**/recent_group", lambda route: route.fulfill(json=group))
        page.locator("#read").click()
        expect(page.locator("#group pre")).to_have_text([MARKUP] * 2)
        assert page.locator("img, h1 b, td b, pre b").count() == 0
        for chart in ("throughput", "samples", "kv"):
            assert [page.locator(f"#{chart} .mark.{kind}").count() for kind in ("sync", "bad")] == [1, 2]
            # In one call, since the page replaces its lines every second.
            assert page.evaluate(f"document.querySelector('#{chart} .line').getBoundingClientRect().height") > 10
        expect(page.locator("#throughput .mark.sync title")).to_contain_text("Version 41 stalled generation for")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.evaluate("[...document.querySelectorAll('section')].every(s => s.scrollWidth <= s.clientWidth)")

        client.resume()
        with pytest.raises(SyncError), client.sync(transport="http") as sync:
            expect(page.locator("#state")).to_have_text("Syncing")
            sync.put("no.such.weight", model.lm_head.weight)
        page.locator("#syncs td", has_text="no.such.weight").select_text()
        for version in range(42, 48):  # more than the table shows
            client.update_weights(model, version=version)
        expect(tile(page, "Weight version")).to_have_text("47")
        assert "no.such.weight" in page.evaluate("getSelection().toString()")

        server.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#state")).to_have_text("Not answering")
            expect(page.locator("#main")).to_have_class("old")
        finally:
            server.send_signal(signal.SIGCONT)
        expect(page.locator("#state")).to_have_text("Idle")
        server.terminate()
        expect(page.locator("#state")).to_have_text("Unreachable")
        expect(page.locator("#main")).to_have_class("old")
        assert set(page.urls) == {f"{server.url}/", f"{server.url}/history", f"{server.url}/recent_group"}
    with serving(tiny_folder, "--device", "cpu", "--port", server.url.rsplit(":", 1)[1], "--api-key", KEY):
        expect(page.locator("#state")).to_have_text("Locked")
        page.set_viewport_size({"width": 1200, "height": 860})  # which redraws
        expect(page.locator("#main")).to_be_hidden()


def test_short_batches_show_the_rate_of_the_counter(page, server, client):
    history = requests.get(f"{server.url}/history", timeout=20).json()
    idle = {"running": 0, "waiting": 0, "kv_tokens_used": 0, "kv_tokens_unshared": 0}
    # The points of a batch of 8 samples and 600 tokens in each of 10 seconds. None runs at this moment.
    points = [idle | {"time": 100 + second, "tokens": 600 * second, "running": 8} for second in range(11)]
    history |= {"points": points, "now": idle | {"time": 110.1, "tokens": 6060}, "time": 110.1}
    page.route("**/history", lambda route: route.fulfill(json=history))
    page.goto(server.url)
    expect(tile(page, "Tokens a second")).to_have_text("600")
    expect(tile(page, "Running")).to_have_text("8 / 0")
    expect(page.locator("#state")).to_have_text("Generating")


def test_it_asks_for_the_key_and_shows_a_stalled_rank_and_a_dead_replica(page, tiny_folder, other):
    with serving(tiny_folder, "--device", "cpu", "--dp-size", 2, "--api-key", KEY) as server:
        page.goto(server.url)
        for key, state in (("wröng", "That key is wrong"), (KEY, "Idle")):
            expect(page.locator("#main")).to_be_hidden()
            page.locator("#key").fill(key)
            page.locator("#key").press("Enter")
            expect(page.locator("body")).to_contain_text(state)
        assert requests.get(f"{server.url}/recent_group", timeout=20).status_code == 401
        page.reload()
        expect(page.locator("#ranks td", has_text="healthy")).to_have_count(2)
        with RolloutClient(server.url, api_key=KEY) as client:
            client.update_weights(other)  # so that a restarted replica stays stale
            client.pause()
        rank = ranks_under(server.pid)[0]
        rank.suspend()
        try:
            expect(page.locator("#state")).to_contain_text("Stalled")
            expect(page.locator("#ranks td", has_text="stalled for")).to_have_count(1)
        finally:
            rank.kill()
        expect(page.locator("#ranks")).to_contain_text("was killed by SIGKILL")
        expect(page.locator("#state")).to_have_text("Degraded · Paused")
        assert set(page.urls) == {f"{server.url}/", f"{server.url}/history"} and not page.context.cookies()


def test_another_page_can_neither_read_nor_drive_nor_frame_it(tiny_folder, tmp_path):
    def handler(*arguments):
        return SimpleHTTPRequestHandler(*arguments, directory=tmp_path)

    with (
        serving(tiny_folder, "--device", "cpu") as server,
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as other,
        browser_page() as page,
    ):
        (tmp_path / "index.html").write_text(f'<iframe src="{server.url}/"></iframe>')
        Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        assert page.frames[1].locator("#state").count() == 0
        page.evaluate("url => fetch(url + '/pause', {method: 'POST', mode: 'no-cors'}).catch(() => 0)", server.url)
        assert page.evaluate("url => fetch(url + '/history').then(() => 'read', () => 'no')", server.url) == "no"
        counts = requests.get(f"{server.url}/metrics", timeout=20).text
        assert all(f'route="{path}",status="403"' in counts for path in ("/", "/pause", "/history"))
        assert "rollout_paused 0.0" in counts
