import shutil
from contextlib import closing

import pytest


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver, closing(driver.chromium.launch(executable_path=chromium)) as browser:
        yield browser


@pytest.fixture
def open_tab(browser):
    """Returns a function that opens a tab. A script error in one fails the test."""
    tabs = []
    errors = []

    def create_tab(width=1024, height=768, **options):
        tab = browser.new_page(viewport={"width": width, "height": height}, **options)
        tab.set_default_timeout(120_000)
        tab.on("pageerror", lambda error: errors.append(error))
        tabs.append(tab)
        return tab

    yield create_tab
    for tab in tabs:
        tab.close()
    assert not errors


@pytest.fixture
def tab(open_tab):
    return open_tab()
