"""The pages in headless Chromium. Skipped where no `chromium` is on the path."""

import re
import shutil
from dataclasses import replace

import pytest
import tiny
from playwright.sync_api import sync_playwright

from leakgauge.reporting.page import render_page

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")


def test_pages_fetch_nothing_run_nothing_fit_a_phone_and_print(finished, synthesized):
    pages = [path for _, r in (finished, synthesized) for path in (r.report, r.release / "report.html")]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests, errors, shown = browser.new_page(viewport={"width": 360, "height": 740}), [], [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda found: errors.append(found))
        for path in pages:
            page.goto(path.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            assert page.locator("script, img, b, i").count() == 0
            assert "epsilon" not in page.inner_text("header").lower()
            assert page.pdf().startswith(b"%PDF")
            shown.append(page.inner_text("body"))
        page.set_viewport_size({"width": 680, "height": 900})  # a sheet of A4 within its margins
        page.emulate_media(media="print")
        page.goto(pages[2].as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 680
        browser.close()
    assert (requests, errors) == ([path.as_uri() for path in (*pages, pages[2])], [])
    assert all(tiny.MARKUP in text for text in shown)  # as the purpose, and as a label
    assert "'<b>note</b>'" in shown[0]
    assert f"<b>{tiny.SECRET}" in shown[0]  # in a record


def test_the_first_page_fits_one_sheet_with_the_longest_declarations(finished, synthesized, classified):
    long = "Words of middling width " * 80
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size(
            {"width": 688, "height": 950}
        )  # A4's width and Letter's height, within the margins
        page.emulate_media(media="print")
        for run in (finished[1], synthesized[1].run, classified[1]):
            own = run.evidence.specification
            policy = replace(own.policy, purpose=long, recipients=long)
            own = replace(own, policy=policy, operator=long, data_name=long, stored_before_training=False)
            page.set_content(render_page(replace(run, evidence=replace(run.evidence, specification=own)), ()))
            assert page.locator(".first").bounding_box()["height"] < 950
            assert not re.search(
                r"rung|gauge\b|\bnats|compliant|anonymous", page.inner_text(".first").replace("leakgauge", "")
            )
            assert all(
                text in page.inner_text(".first") for text in (run.fingerprint, "Running total", own.date)
            )
