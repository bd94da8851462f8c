"""The page in a real Chromium."""

import json

import pytest

import ray_ood
from tests.support import HOSTILE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("width", [360, 1200])
def test_the_page_asks_for_nothing_fits_the_screen_and_shows_markup_as_text(
    browser, hostile_run, tmp_path, width
):
    ray_ood.report(hostile_run, out=tmp_path, examples=True)
    page = (tmp_path / "report.html").as_uri()
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get_log("performance")
    browser.get(page)
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [
        e["params"]["request"] for e in events if e["method"] == "Network.requestWillBeSent"
    ]
    assert {request["url"] for request in requests} - {"data:,"} == {page}
    # Whatever the page's own policy had blocked would be logged here.
    assert browser.get_log("browser") == []

    def ask(expression):
        return browser.execute_script(f"return {expression}")

    ask("document.querySelectorAll('details').forEach(part => part.open = true)")
    assert ask("document.documentElement.scrollWidth") <= width
    assert ask("document.querySelectorAll('img, script, a').length") == 0
    assert ask("document.body.innerText").count(HOSTILE) > 10
    assert ask("document.querySelector('h1').getBoundingClientRect().bottom") < 400
    trials = "document.querySelectorAll('path.dots, path.crosses')"
    drawn = ask(f"[...{trials}].map(path => path.getBBox().height)")
    assert len(drawn) > 10 and max(drawn) > 100
