"""Two ways to use a workspace in a test: by its addresses, and through its page in Chromium."""

import base64
import http.client
import json
import subprocess
import time
import uuid
import zlib
from urllib.parse import urlsplit

import numpy as np

from helpers import COMMAND


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def layers_of(patch):
    """Its segments and its marks."""
    shape, layers = (
        (patch["height"], patch["width"]),
        zlib.decompress(base64.b64decode(patch["layers"])),
    )
    segments = np.ndarray(shape, "<u2", layers)
    return segments.astype(int), np.ndarray(shape, "u1", layers, segments.nbytes)


class Caller:
    """One tab, without a browser."""

    def __init__(self, address, name="Ada"):
        self.address, self.who = urlsplit(address), {"tab": uuid.uuid4().hex, "name": name}
        self.patch = None

    def request(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.address.port, timeout=60)
        path = path if path.startswith("/") else self.address.path + path
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def post(self, path, expect=200, **body):
        response = self.request(f"api/{path}", json.dumps(self.who | body))
        assert response.status == expect, response.body
        return json.loads(response.body)

    def open(self, key=None):
        self.patch = self.post("open", key=key)["patch"]
        return self.patch

    def act(self, action, expect=200, **more):
        entry = self.who | {"id": uuid.uuid4().hex, "action": action} | more
        where = {name: self.patch[name] for name in ("key", "seen", "start")}
        answer = self.post("act", expect, entry=entry, **where)
        self.patch = answer.get("patch", self.patch)
        return answer

    def stroke(self, tool, *points, **more):
        return self.act("stroke", stroke={"tool": tool, "points": points}, **more)

    def job(self, kind):
        """Once it has ended."""

        def ended():
            job = self.post("status")["jobs"].get(kind)
            return job and job["state"] != "running" and job

        return until(ended)


class Server:
    """`macs-deploy annotate`, in a process that can be killed and started again."""

    def __init__(self, *arguments):
        self._line = [*COMMAND, "annotate", *map(str, arguments), "--no-browser", "--json"]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._line, stdout=subprocess.PIPE)
        self.address = json.loads(self.process.stdout.readline())["address"]

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Person:
    """Works the page with real pointer and key events."""

    def __init__(self, context, address, name=None):
        self.page, self.faults, self.asked = context.new_page(), [], []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("request", lambda request: self.asked.append(request.url))
        self.page.goto(address)
        self.page.wait_for_selector("#drawing[data-key]")
        if name:
            self.page.fill("#name", name)
            self.page.keyboard.press("Enter")

    def shown(self, name):
        return self.page.get_attribute("#drawing", f"data-{name}")

    def wait_for(self, name, value=None, unlike=None):
        match = f'[data-{name}="{value}"]' if unlike is None else f':not([data-{name}="{unlike}"])'
        self.page.wait_for_selector(f"#drawing{match}", timeout=150_000)

    def on_screen(self, points):
        left, top, zoom = map(float, self.shown("view").split(","))
        box = self.page.locator("#drawing").bounding_box()
        return [(box["x"] + left + zoom * x, box["y"] + top + zoom * y) for x, y in points]

    def drag(self, *points, **button):
        first, *others = self.on_screen(points)
        self.page.mouse.move(*first)
        self.page.mouse.down(**button)
        for point in others:
            self.page.mouse.move(*point)
        self.page.mouse.up(**button)

    def edit(self, key, *points):
        """With the tool on that key, if there are points; and waits until it shows."""
        seen = self.shown("seen")
        self.page.keyboard.press(key)
        if points:
            self.drag(*points)
        self.wait_for("seen", unlike=seen)

    def finish(self, key="Enter"):
        patch = self.shown("key")
        self.page.wait_for_timeout(400)  # A patch cannot be accepted at first sight.
        self.page.keyboard.press(key)
        self.wait_for("key", unlike=patch)
        return patch
