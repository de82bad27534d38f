import json
import socket
import stat
from pathlib import Path

import pytest

import macs_deploy
from clients import Caller
from macs_core.cache import cache_folder
from macs_deploy import MacsError

pytestmark = pytest.mark.usefixtures("no_jobs")
PATHS = ["", "main.js", "sections/round-1-0001/1.png", "thumbnails/round-1-0001.jpg"]


def test_every_request_needs_the_token_our_host_and_our_origin(workspace):
    tab = Caller(workspace.address)
    assert tab.address.hostname == "127.0.0.1" and len(tab.address.path) > 30
    for path, body in [*((path, None) for path in PATHS), ("api/open", json.dumps(tab.who))]:
        assert tab.request(path, body).status == 200
        assert tab.request(path, body, Host="localhost:9000").status == 200  # Through a tunnel.
        for prefix in "/", "/wrong/", f"{tab.address.path[:-2]}/", "/%C3%A9/":
            assert tab.request(prefix + path, body).status == 403
        for host in "lab.example", "192.0.2.1", "[", "":
            assert tab.request(path, body, Host=host).status == 403
        for origin in "http://lab.example", "null", "http://127.0.0.1:1":
            assert tab.request(path, body, Origin=origin).status == 403


def test_the_page_may_load_nothing_from_outside_and_gives_its_address_to_nobody(workspace):
    page = Caller(workspace.address).request("")
    assert page.getheader("Content-Security-Policy").startswith("default-src 'self';")
    assert page.getheader("Referrer-Policy") == "no-referrer"


def test_the_token_is_kept_from_other_users_and_out_of_the_project(workspace):
    token = Caller(workspace.address).address.path.strip("/").encode()
    (file,) = (cache_folder() / "addresses").iterdir()
    assert token in file.read_bytes() and stat.S_IMODE(file.stat().st_mode) == 0o600
    assert not any(token in p.read_bytes() for p in workspace.path.rglob("*") if p.is_file())


def test_a_server_for_the_network_takes_its_own_names_and_still_needs_the_token(run, monkeypatch):
    listen = socket.create_server
    monkeypatch.setattr(
        socket, "create_server", lambda at, **more: listen(("127.0.0.1", at[1]), **more)
    )
    with macs_deploy.annotate(run, host="0.0.0.0", browser=False) as workspace:
        tab = Caller(workspace.address)
        hosts = socket.gethostname(), "192.0.2.1:8000", "lab.example"
        assert [tab.request("", Host=host).status for host in hosts] == [200, 200, 403]
        assert tab.request("/", Host=hosts[0]).status == 403


def test_large_malformed_and_wandering_requests_are_refused(workspace):
    tab = Caller(workspace.address)
    assert tab.request("api/act", "", **{"Content-Length": "9999999"}).status == 413
    assert tab.request("api/act", iter([b"{}"])).status == 411
    assert tab.request("api/open", "{").status == 422
    for body in {"key": "../run.json"}, {"name": "x" * 41}, {"name": " "}:
        tab.post("open", 422, **body)
    assert "no such patch" in tab.post("open", 400, key="round-9-0001")["error"]
    for path in "../routes.py", "%2e%2e/routes.py", "pictures/..%2frun.jpg", "pictures/x.jpg":
        assert tab.request(path).status in (400, 404)
    tab.open()
    for points in [], [(1e9, 0)], [(float("nan"), 0)], [(0, 0)] * 5001:
        tab.stroke("paint", *points, expect=422)
    tab.act("stroke", 422)
    assert not Path(workspace.path, "edits").exists()


def test_a_project_has_one_server_and_a_port_one_user(workspace, scored):
    with pytest.raises(MacsError, match=f"served already at {workspace.address}"):
        macs_deploy.annotate(workspace.path, browser=False)
    with pytest.raises(MacsError, match="Cannot listen"):
        macs_deploy.annotate(
            scored, "other", port=Caller(workspace.address).address.port, browser=False
        )
