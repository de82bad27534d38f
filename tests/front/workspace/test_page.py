"""The page in a real Chromium, which has to be on the path."""

import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import macs_deploy
from clients import Caller, Person, Server, layers_of, until
from helpers import read_zarr
from macs_core.models.folder import open_model
from macs_core.runs.corrections import learnt_origins

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the path")
expect.set_options(timeout=120_000)
ACROSS = (5, 60), (120, 70)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Each visit is from a browser of its own, unless it is `beside` another."""
    people = []

    def opened(address, name=None, beside=None, **device):
        context = beside.page.context if beside else browser.new_context(**device)
        people.append(Person(context, address, name))
        return people[-1]

    yield opened
    for person in people:
        person.page.context.close()
        assert not person.faults
        assert all(url.startswith("http://127.0.0.1:") for url in person.asked)


def journal(run, key):
    lines = (run / f"edits/{key[-4:]}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def tools(run, key):
    return [e["stroke"]["tool"] if "stroke" in e else e["action"] for e in journal(run, key)]


def picture(person):
    person.page.mouse.move(0, 0)
    person.page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done, 50)))")
    return person.page.locator("#stage").screenshot()


def test_every_tool_changes_the_screen_and_undo_restores_it(workspace, run, visit, no_jobs):
    ada = visit(workspace.address, "Ada")
    key, pictures = ada.shown("key"), [picture(ada)]
    strokes = (
        ACROSS,
        [(64, -5), (60, 133)],
        [(20, 20), (40, 24)],
        [(20, 20), (30, 22)],
        [(100, 110)],
        [(9, 110)],
    )
    for number, points in enumerate(strokes, 1):
        ada.edit(str(number), *points)
        pictures.append(picture(ada))
    assert len(set(pictures)) == 7
    assert tools(run, key) == ["join", "split", "paint", "erase", "not_a_cell", "unsure"]
    np.testing.assert_allclose(journal(run, key)[0]["stroke"]["points"], ACROSS, atol=0.3)
    for action, number in ("Control+z", 5), ("Control+z", 4), ("Control+Shift+z", 5):
        ada.edit(action)
        assert picture(ada) == pictures[number]

    ada.page.reload()
    ada.wait_for("seen", 9)
    assert picture(ada) == pictures[5] and not ada.page.is_visible("#guide")
    ada.drag((-20, -10))
    expect(ada.page.locator("#toast")).to_contain_text("drag from one into the other")
    accepted, _, rejected = (ada.finish(key) for key in ("Enter", "s", "x"))
    found = [[path.stem for path in (run / kind).iterdir()] for kind in ("labels", "rejected")]
    assert found == [[accepted[-4:]], [rejected[-4:]]]


def test_looking_around_changes_the_screen_and_not_the_patch(workspace, run, visit, no_jobs):
    ada = visit(workspace.address, "Ada")
    page, pictures = ada.page, [picture(ada)]
    for change in (
        lambda: page.keyboard.press("o"),
        lambda: page.keyboard.press("m"),
        lambda: page.click("[data-section]:enabled:not([aria-pressed=true])"),
        lambda: page.fill("#contrast", "2"),
        lambda: ada.drag((20, 20), (50, 50), button="right"),
        lambda: (page.mouse.move(500, 400), page.mouse.wheel(7, 12)),  # A trackpad scrolls.
    ):
        change()
        pictures.append(picture(ada))
    assert len(set(pictures)) == len(pictures)
    (spot,), view = ada.on_screen([(30, 40)]), ada.shown("view")
    page.mouse.move(*spot)
    page.mouse.wheel(0, -120)
    ada.wait_for("view", unlike=view)
    assert ada.on_screen([(30, 40)])[0] == pytest.approx(spot, abs=1)
    assert not (run / "edits").exists()
    ada.edit("3", (30, 40), (50, 45))
    np.testing.assert_allclose(
        journal(run, ada.shown("key"))[0]["stroke"]["points"][0], (30, 40), atol=0.3
    )


def test_a_finger_and_a_pen_draw_and_two_fingers_zoom(workspace, run, visit, no_jobs):
    ada = visit(workspace.address, "Ada", has_touch=True, viewport={"width": 820, "height": 1180})
    device = ada.page.context.new_cdp_session(ada.page)

    def touch(*frames):
        screens = [ada.on_screen(fingers) for fingers in frames]
        for kind, fingers in zip(["Start", "Move", "End"], [*screens, []], strict=True):
            points = [{"x": x, "y": y, "id": n} for n, (x, y) in enumerate(fingers)]
            device.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        ada.page.wait_for_timeout(300)

    touch(ACROSS[:1], ACROSS[1:])
    zoom = float(ada.shown("view").split(",")[2])
    touch([(50, 60), (70, 60)], [(45, 60), (75, 60)])
    assert float(ada.shown("view").split(",")[2]) == pytest.approx(1.5 * zoom, rel=0.05)
    ada.page.tap("[data-tool=paint]")
    line = ada.on_screen([(40, 50), (80, 50), (80, 50)])
    for kind, (x, y) in zip(("Pressed", "Moved", "Released"), line, strict=True):
        event = {"type": f"mouse{kind}", "x": x, "y": y, "button": "left", "pointerType": "pen"}
        device.send("Input.dispatchMouseEvent", event)
    ada.wait_for("seen", 2)
    touch([(40, 70)], [(80, 70)])  # The hand that holds the pen.
    assert tools(run, ada.shown("key")) == ["join", "paint"]


def test_two_annotators_and_two_tabs_get_in_nobodys_way(workspace, run, visit, no_jobs):
    name = "<img src=x onerror=alert(1)>"
    ada, bo = visit(workspace.address, "Ada"), visit(workspace.address, name)
    assert ada.shown("key") != bo.shown("key")
    ada.edit("1", *ACROSS)
    twin = visit(workspace.address, beside=ada)
    twin.edit("3", (20, 20), (60, 20))
    ada.wait_for("seen", 2)
    ada.edit("3", (20, 100), (60, 100))
    assert tools(run, ada.finish()) == ["join", "paint", "paint", "accept"]
    done = bo.finish()

    ada.page.click("#to-overview")
    expect(ada.page.locator("#people")).to_contain_text(f"{name}: 1 in")
    ada.page.click(f"#gallery [data-key={done}]")
    ada.wait_for("key", done)
    expect(ada.page.locator("#state")).to_contain_text("Accepted")


def test_nothing_is_lost_to_a_dropped_connection_a_reload_or_a_killed_server(run, visit):
    server = Server(run)
    try:
        ada = visit(address := server.address, "Ada")
        page, key = ada.page, ada.shown("key")
        ada.edit("1", *ACROSS)
        page.route("**/api/act", lambda route: route.abort())
        page.keyboard.press("3")
        ada.drag((20, 20), (60, 20))
        expect(page.locator("#alerts")).to_contain_text("1 edit is not saved yet")
        expect(page.locator("#accept")).to_be_disabled()
        page.on("dialog", lambda dialog: dialog.accept())
        page.reload()
        page.unroute("**/api/act")
        ada.wait_for("seen", 2)

        server.kill()
        page.keyboard.press("6")
        ada.drag((100, 110))
        expect(page.locator("#alerts")).to_contain_text("cannot be reached")
        server.start()
        ada.wait_for("seen", 3)
        expect(page.locator("#alerts")).to_be_empty()
        assert server.address == address and tools(run, key) == ["join", "paint", "unsure"]

        shutil.rmtree(run / "labels")
        (run / "labels").touch()
        page.keyboard.press("Enter")
        expect(page.locator("#alerts")).to_contain_text("Cannot write")
        (run / "labels").unlink()
        ada.wait_for("key", unlike=key)
        assert (run / "labels/0001.tif").is_file()
    finally:
        server.kill()


def test_the_whole_loop_from_a_volume_to_neurons(stack, stack_file, visit):
    with macs_deploy.annotate(stack_file, "project", patch=64, browser=False) as workspace:
        ada, project = visit(workspace.address, "Ada"), workspace.path
        page, other = ada.page, Caller(workspace.address, "Ada")
        ada.finish()
        until(lambda: (project / "audit-1").exists())
        done = [ada.finish() for _ in range(4)]
        assert done[-1].startswith("audit")
        expect(page.locator("#activity")).to_contain_text("Learning")
        begun = ada.shown("key")
        ada.edit("3", (10, 10), (30, 10))
        frozen = layers_of(other.open(begun))[0]
        ada.finish("s")

        ada.wait_for("model", "model-1")  # The untouched patch on the screen is refreshed.
        assert len(learnt_origins(open_model(project / "model-1"))) == 4
        assert (layers_of(other.open(begun))[0] == frozen).all()
        until(lambda: (project / "round-2").exists())

        page.click("#to-overview")
        expect(page.locator("#charts figure")).to_have_count(3)
        expect(page.locator("#charts circle")).to_have_count(6)
        expect(page.locator("#advice")).to_contain_text("cannot be told yet whether")
        expect(page.locator("#after-name")).to_have_text("model-1")
        with page.expect_popup(timeout=120_000) as viewer:
            page.click("[data-output=neurons] button")
        assert "/v/" in viewer.value.url
        ids = read_zarr(project / "outputs/neurons-model-1.zarr")
        assert ids.shape[-3:] == stack.shape and len(np.unique(ids)) > 20
        expect(page.locator("#alerts")).to_be_empty()
    assert macs_deploy.evaluate(project / "audit-1", model=project / "model-1")["patches"] == 1
