"""The page in a real browser."""

import shutil

import pytest

from tests.serving.servers import served
from tests.speech.films import film

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET).new_page(
            viewport={"width": 360, "height": 740}
        )


def test_on_a_phone_and_by_keyboard_from_a_key_to_a_span_that_seeks(page, model, tmp_path):
    errors, urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    with served(model, api_key="secret", max_tokens=12) as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("tiny")
        (tmp_path / "bad.mp4").write_text("no video")
        page.locator("#file").set_input_files(tmp_path / "bad.mp4")
        expect(page.get_by_role("status")).to_contain_text("bad.mp4: is not a video")
        page.locator("#file").set_input_files(film(tmp_path / f"{MARKUP}.mkv", 8, cues=[(5, 7, "Good morning <3")]))
        expect(page.locator("#question")).to_be_focused(timeout=30_000)
        for turn, question in enumerate([MARKUP, "And then?", "When does someone say good morning?"], 1):
            page.keyboard.type(question)
            page.keyboard.press("Enter")
            expect(page.locator("#log > div")).to_have_count(2 * turn)
            expect(page.locator("#log")).to_have_attribute("aria-busy", "false", timeout=30_000)
            expect(
                page.locator("#marks .keyframe").first if turn < 3 else page.locator("#marks .heard")
            ).to_be_visible()
        expect(page.locator("#log > div").first).to_have_text(MARKUP)
        expect(page.locator("#log > div").last).to_contain_text("Good morning <3")
        player = page.locator("#player")
        player.evaluate(
            "player => (player.onseeking = () => (player.dataset.sought = Math.floor(player.currentTime)), 0)"
        )
        page.locator("#timeline").click(position={"x": 20, "y": 10})
        expect(player).to_have_attribute("data-sought", "0")
        page.locator("#marks .heard").press("Enter")
        expect(player).to_have_attribute("data-sought", "5")
        assert page.locator("img, .error").count() == 0
        assert page.locator("html").evaluate("html => html.scrollWidth") <= 360
        assert not errors and all(url.removeprefix("blob:").startswith((server.url, "data:")) for url in urls)
