"""Serves model folders as the Hugging Face hub does."""

import hashlib
import json
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.helpers.loopback import QuietHandler, on_loopback

COMMIT = "0" * 40


@contextmanager
def serving(folders, gated=()):
    """`folders` are by name. Gives the address for HF_ENDPOINT."""

    class Handler(QuietHandler):
        def do_GET(self):
            parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
            name, is_file = "/".join(parts[:2]), parts[2:3] == ["resolve"]
            if name in gated and is_file:
                return self.answer(403, {"X-Error-Code": "GatedRepo"})
            if name not in folders:
                return self.answer(404, {"X-Error-Code": "RepoNotFound"})
            if not is_file and not parts[4:]:
                listing = [] if "tree" in parts else {"id": name, "sha": COMMIT, "siblings": []}
                return self.answer(200, {}, json.dumps(listing).encode())
            if not (file := Path(folders[name], *parts[4:])).is_file():
                return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            body = file.read_bytes()
            return self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body)

        def answer(self, status, headers, body=b""):
            self.send_response(status)
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with on_loopback(Handler) as address:
        yield address
