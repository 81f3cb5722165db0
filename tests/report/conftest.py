import shutil
import sys

import pytest

from tests.helpers import running

CHROMIUMS = ("chromium", "google-chrome", "chromium-browser")
OFFLINE = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")


def on_path(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"none of {', '.join(names)} is on PATH")


@pytest.fixture(scope="module")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    program = on_path(*CHROMIUMS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    """Through Mozilla's own client, as Playwright drives only its own build. It takes a proxy that is not there."""
    program = on_path("firefox-esr", "firefox")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(running.ROOT / ".peers/marionette")])
        marionette = pytest.importorskip("marionette_driver.marionette")
        proxy = {f"network.proxy.{kind}": "127.0.0.1" for kind in ("http", "ssl")} | {"network.proxy.type": 1}
        proxy |= {f"network.proxy.{kind}_port": running.free_port() for kind in ("http", "ssl")}
        log = str(tmp_path_factory.mktemp("firefox") / "log")
        client = marionette.Marionette(bin=program, port=running.free_port(), headless=True, gecko_log=log, prefs=proxy)
        try:
            client.start_session()
            yield client
        finally:
            client.cleanup()
