import psutil

import macs_deploy
from clients import Caller, Server, until


def test_a_failed_round_shows_its_cause_and_loses_nothing(workspace, run):
    tab = Caller(workspace.address)
    assert "nothing new" in tab.post("job", 400, kind="learn")["error"]
    tab.open()
    tab.act("accept")
    (run / "labels/0005.png").write_text("not an image")
    tab.post("job", kind="learn")
    job = tab.job("learn")
    assert job["state"] == "failed" and "0005.png" in job["error"]
    assert tab.post("status")["unlearnt"] == 1 and not list(run.glob("model*"))


def test_without_the_train_extra_the_queue_still_goes_on(stack_file, monkeypatch):
    monkeypatch.setattr("macs_deploy.workspace.coach.find_spec", lambda name: None)
    macs_deploy.score(stack_file, out="run", k=1, patch=128)
    with macs_deploy.annotate("run", browser=False) as workspace:
        tab = Caller(workspace.address)
        first = tab.open()
        tab.act("accept")
        assert "train extra" in tab.post("job", 400, kind="learn")["error"]
        assert until(tab.open)["key"] == "round-2-0001" != first["key"]


def test_a_killed_job_is_reported_and_no_job_outlives_a_killed_server(run):
    server = Server(run)
    tab, parent = Caller(server.address), psutil.Process(server.process.pid)
    try:
        tab.post("job", kind="neurons")
        parent.children()[0].kill()
        assert "stopped from outside" in tab.job("neurons")["error"]
        tab.post("job", kind="view")
        assert tab.job("view")["address"].startswith("http://127.0.0.1:")
        children = parent.children()
    finally:
        server.kill()
    assert children
    until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children), 20)
