"""Serves one project, from a thread, until it is closed or Python ends."""

import hashlib
import json
import os
import secrets
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import uvicorn
from filelock import FileLock, Timeout

from macs_core.cache import cache_folder
from macs_core.errors import Busy, explained
from macs_core.progress import log
from macs_deploy.workspace.coach import Coach
from macs_deploy.workspace.desk import Desk
from macs_deploy.workspace.guard import Guard, is_loopback
from macs_deploy.workspace.project import Project
from macs_deploy.workspace.routes import make_app

_open: set["Workspace"] = set()
"""A workspace goes on serving even if nobody holds on to it."""


class Workspace:
    """Open its `address` in a browser."""

    def __init__(self, project: Project, host: str, port: int) -> None:
        self.path, doorplate = project.path, _Doorplate(project.path)
        with ExitStack() as stack:
            lock = FileLock(project.path / ".lock", timeout=0, thread_local=False)
            try:
                stack.enter_context(lock)
            except Timeout:
                where = f" at {doorplate.last['address']}" if doorplate.last else ""
                raise Busy(f"{project.path} is being served already{where}") from None
            listener = stack.enter_context(_listen(host, port, doorplate.last.get("port", 0)))
            port, token = (
                listener.getsockname()[1],
                doorplate.last.get("token") or secrets.token_urlsafe(24),
            )
            self.address = f"http://{_reachable(host)}:{port}/{token}/"
            doorplate.save({"token": token, "port": port, "address": self.address})

            desk = Desk(project)
            coach = Coach(desk, (host, (port + 1) % 65536))
            stack.callback(coach.close)
            app = Guard(make_app(desk, coach, token), token, host)
            quiet: dict[str, Any] = {
                "log_config": None,
                "access_log": False,
                "server_header": False,
            }
            config = uvicorn.Config(
                app,
                ws="none",
                lifespan="off",
                proxy_headers=False,
                timeout_graceful_shutdown=2,
                **quiet,
            )
            self._server = uvicorn.Server(config)
            self._thread = threading.Thread(
                target=self._server.run, args=([listener],), daemon=True
            )
            self._thread.start()
            self._cleanup = stack.pop_all()
        _open.add(self)
        if not is_loopback(host):
            log.warning(
                "Anyone on this network who has the address can use it. It is not encrypted."
            )

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._cleanup.close()
        _open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Workspace({self.address})"


class _Doorplate:
    """A project's last token and port. They are used again, so that an open page finds its way
    back after a restart. They are kept outside the project, which may be copied or shared."""

    def __init__(self, project: Path) -> None:
        name = hashlib.sha256(os.fsencode(project)).hexdigest()[:32]
        self._path, self.last = cache_folder() / "addresses" / name, dict[str, Any]()
        with suppress(OSError, ValueError):
            self.last = json.loads(self._path.read_bytes())

    def save(self, facts: dict[str, Any]) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(
                self._path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)
            ) as file:
                json.dump(facts, file)
        except OSError as error:
            log.warning("The address will change at the next start: %s", error)


def _listen(host: str, port: int, last_port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not port and last_port:
        with suppress(OSError):
            return socket.create_server((host, last_port), family=family)
    with explained(f"Cannot listen on {host}, port {port}"):
        return socket.create_server((host, port), family=family)


def _reachable(host: str) -> str:
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host
