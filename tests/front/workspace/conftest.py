import shutil

import pytest

import macs_deploy

WHOLE_PATCHES = ":,:320,:448"


@pytest.fixture(scope="session")
def scored(stack_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("scored") / "run"
    return macs_deploy.score(stack_file, out=out, k=12, patch=128, nearby=0, roi=WHOLE_PATCHES).path


@pytest.fixture
def run(scored, tmp_path):
    return shutil.copytree(scored, tmp_path / "run")


@pytest.fixture
def workspace(run):
    with macs_deploy.annotate(run, browser=False) as opened:
        yield opened


@pytest.fixture
def no_jobs(monkeypatch):
    """Nothing starts by itself."""
    monkeypatch.setattr("macs_deploy.workspace.coach.Coach._decide", lambda self: None)
