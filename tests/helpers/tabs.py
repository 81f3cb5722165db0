"""One way to use a page in Chromium and in Firefox, with real clicks and keys."""

import json
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.helpers import running


class Tab:
    def all(self, selector, of="element.textContent"):
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map((element) => {of})")

    def text(self, selector="body"):
        return " ".join(" ".join(self.all(selector, "element.innerText")).split())

    def until(self, condition):
        """The page may be reloading meanwhile."""

        def holds():
            with suppress(Exception):
                return condition()

        running.wait_until(holds, seconds=30, pause=0.03)

    def settle(self):
        self.until(lambda: not self.all('.viewer:not([aria-busy="false"])'))

    def open(self, url):
        self.go("about:blank")
        self.go(url)
        self.settle()

    def fill(self, name, text):
        self.type(f"[name={name}]", text)
        self.settle()

    def press(self, selector):
        self.click(selector)
        self.settle()

    def is_in_view(self, selector):
        """Whether a click on its middle would reach it."""
        middle = "(({x, y, width, height}) => [x + width / 2, y + height / 2])(element.getClientRects()[0])"
        return self.all(selector, f"element.contains(document.elementFromPoint(...{middle}))")[0]

    @property
    def url(self):
        return self.js("location.href")


class ChromiumTab(Tab):
    def __init__(self, page):
        self.js, self.go, self.type, self.reload = page.evaluate, page.goto, page.fill, page.reload
        self.click = lambda selector: page.locator(selector).first.click()
        self.back = page.go_back


class FirefoxTab(Tab):
    def __init__(self, client):
        self.go, self.reload, self.back = client.navigate, client.refresh, client.go_back
        self.js = lambda code: client.execute_script(f"return {code}", sandbox=None)
        self._find = partial(client.find_element, "css selector")

    def click(self, selector):
        self._find(selector).click()

    def type(self, selector, text):
        (field := self._find(selector)).send_keys("\ue003" * len(field.get_property("value")) + text)  # Backspace


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
