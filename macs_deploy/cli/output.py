"""How commands print what the API returns."""

import json
import os
import shlex
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

USER_ERROR = 2
PARTLY_FAILED = 3


def show_files(files: list[Path], as_json: bool) -> None:
    show({"files": list(map(str, files))}, as_json, "\n".join(map(str, files)))


def keep_serving(viewer: Any, as_json: bool) -> None:
    _wait({"address": viewer.get_viewer_url()}, as_json, "Press Ctrl-C to stop.")


def keep_annotating(workspace: Any, as_json: bool) -> None:
    facts = {"address": workspace.address, "project": str(workspace.path)}
    with workspace:
        _wait(facts, as_json, f"All work is saved in {workspace.path}\nPress Ctrl-C to stop.")


def _wait(facts: dict[str, str], as_json: bool, text: str) -> None:
    show(facts, as_json, f"Open {facts['address']}\n{text}")
    sys.stdout.flush()
    with suppress(KeyboardInterrupt):
        threading.Event().wait()


def show_curves(facts: dict[str, Any], as_json: bool) -> None:
    show(facts, as_json, f"Wrote {facts['csv']} and {facts['plot']}")


def show(facts: dict[str, Any], as_json: bool, text: str | None = None) -> None:
    print(json.dumps(facts) if as_json else text or "\n".join(_lines(facts)))


def show_run(run: Any, as_json: bool) -> None:
    record, seconds = run.record, run.record.timings["total_s"]
    done, then = f"Queued {len(run.queue)} patches", f"Open {run.file('report.html')}"
    if record.shard:
        done = f"Scored shard {record.shard}"
        then = "When all have finished: macs-deploy select SHARD... --out RUN"
    how = f"({record.runtime} {record.precision} on {record.device}, {seconds:.1f} s)"
    show(run.summary(), as_json, f"{done} in {run.path}\n{how}\n{then}")
    if record.failed:
        raise typer.Exit(PARTLY_FAILED)


def show_demo(run: Any, as_json: bool) -> None:
    show_run(run, as_json)
    if not as_json:
        command = shlex.join(["macs-deploy", "annotate", os.path.relpath(run.path)])
        print(f"To correct its patches in a browser, run: {command}")


def show_review(facts: dict[str, Any], as_json: bool) -> None:
    problems = facts["problems"]
    head = f"Labelled patches: {facts['labelled']}. Problems: {len(problems)}."
    show(facts, as_json, "\n".join([head, *(f"- {p}" for p in problems), f"Open {facts['page']}"]))
    if problems:
        raise typer.Exit(USER_ERROR)


def show_evaluation(facts: dict[str, Any], as_json: bool) -> None:
    if as_json or "rounds" not in facts:
        return show(facts, as_json)
    titles = {"vi_merges": "merges", "vi_splits": "splits", "vi_segments": "both", "dice": "Dice"}
    table = [["round", "model", *titles.values()]]
    for row in facts["rounds"]:
        ranges = ("{:.2f} ({:.2f}–{:.2f})".format(row[n], *row[f"{n}_interval"]) for n in titles)
        table.append([str(row["round"]), row["model"], *ranges])
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    lines = ["".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    head = f"On {facts['patches']} patches, with {facts['confidence']:.0%} intervals:"
    return print(head, *lines, facts.get("advice", ""), f"Open {facts['page']}", sep="\n")


def show_doctor(facts: dict[str, Any], as_json: bool) -> None:
    runtimes = {
        f"{r['runtime']} on {r['device']}": (
            f"works, in {r['precision']}" if r["works"] else f"no. {r['reason']}"
        )
        for r in facts["runtimes"]
    }
    show(facts if as_json else facts | {"runtimes": runtimes}, as_json)


def show_model(model: Any, as_json: bool) -> None:
    manifest = model.manifest
    facts = {"model": str(model.path), **manifest.model_dump(mode="json", exclude={"files", "job"})}
    head = f"Wrote {model.path}: {manifest.architecture}, in {', '.join(manifest.parity)}"
    # `finetune` has told of these already.
    told = ("audit", "advice", "parent_hash")
    training = {name: value for name, value in manifest.training.items() if name not in told}
    table = _source_table(training.pop("sources", {}))
    show(facts, as_json, "\n".join([head, *_lines(training, "  "), *table]))


def _source_table(sources: dict[str, dict[str, float]]) -> list[str]:
    if not sources:
        return []
    width = max(map(len, [*sources, "source"]))
    lines = [
        "",
        f"  {'source':{width}}" + "".join(f"{name:>12}" for name in next(iter(sources.values()))),
    ]
    for name, row in sources.items():
        numbers = "".join(f"{value:12.3f}" for value in row.values())
        lines.append(f"  {name:{width}}{numbers}  {'#' * round(30 * row['weight'])}")
    return lines


def _lines(facts: dict[str, Any], indent: str = "") -> list[str]:
    width = max(map(len, facts), default=0) + 2
    lines = []
    for name, value in facts.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {str(number): item for number, item in enumerate(value, 1)}
        if isinstance(value, dict):
            lines += [f"{indent}{name}", *_lines(value, indent + "  ")] if value else []
        elif value != []:
            lines.append(f"{indent}{name:{width}}{_text(value)}")
    return lines


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
