"""Keeps one language's server running, and its view of the files current."""

import glob
import os
import shutil
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from fumehood.guest.language_server import Server
from fumehood.guest.serving import Problem, read_file
from fumehood.guest.tree import CHANGED, DELETED

LARGEST_SOURCE = 16 << 20
_MOST_OPEN = 200  # past so many changed files, a new server is quicker
_QUIET_SECONDS = 0.4  # a server that sends diagnostics unasked may send them in several rounds
_PROGRAMS = (".venv/bin", "venv/bin", "node_modules/.bin")
# These are too large to watch. Installing or removing a package changes the folder itself.
_PACKAGES = ("node_modules", "node_modules/@*", ".venv/lib/*/site-packages", "venv/lib/*/site-packages")
_USER_PACKAGES = "~/.local/lib/*/site-packages"
_TSSERVER = "typescript.tsserverRequest"


def uri_of(path: str) -> str:
    return Path(path).as_uri()


def path_of(uri: str) -> str:
    return unquote(urlsplit(uri).path, errors="surrogateescape") if uri.startswith("file:") else uri


def source_of(path: str) -> str | None:
    data = read_file(path, LARGEST_SOURCE)
    return None if data is None else data.decode("utf-8-sig", "replace")


class Language:
    """`setup` is a `fumehood.lookup.servers.Setup`."""

    def __init__(self, root: str, setup: dict[str, Any]) -> None:
        self._changes: dict[str, int] = {}  # what the server has not been told
        self._root = root
        self._setup = setup
        self._server: Server | None = None
        self._folders = [root]  # where projects may begin: those above each file that was asked about
        self._packages: dict[str, int] = {}
        self._open: dict[str, str] = {}
        self._version = 0

    def note(self, changes: dict[str, int]) -> None:
        self._changes |= {
            path: change for path, change in changes.items() if change != CHANGED or path not in self._changes
        }

    def server(self, path: str, deadline: float) -> Server:
        """One that knows of every change so far."""
        changes, self._changes = self._changes, {}
        if self._server and self._is_outdated(self._server, changes):
            self._server.close()
            self._server = None
        inner = [str(each) for each in Path(path).parents if each.is_relative_to(self._root)]
        self._folders = list(dict.fromkeys([*inner, *self._folders]))
        self._packages = self._package_times()
        if self._server is None:
            self._open = {}
            self._server = self._start(deadline)
        elif changes:
            self._tell(self._server, changes)
        self._server.deadline = deadline
        while self._server.name.endswith("pyright-langserver") and not self._server.has_listed_files:
            self._server.listen()
        return self._server

    def _package_times(self) -> dict[str, int]:
        patterns = [f"{glob.escape(folder)}/{each}" for folder in self._folders for each in _PACKAGES]
        found = (path for each in (*patterns, os.path.expanduser(_USER_PACKAGES)) for path in glob.glob(each))
        return {path: os.stat(path).st_mtime_ns for path in found if os.path.exists(path)}

    def _is_outdated(self, server: Server, changes: dict[str, int]) -> bool:
        """Servers take in new settings and packages in their own time, and do not say when they have.

        tsserver does the same with files that come and go.
        """
        sources = {path: change for path, change in changes.items() if self._language_of(path)}
        return (
            not server.is_alive
            or self._packages != self._package_times()
            or len({*self._open, *sources}) > _MOST_OPEN
            or (_has_tsserver(server) and any(change != CHANGED for change in sources.values()))
            or any(Path(path).match(each) for each in self._setup["project_files"] for path in changes)
        )

    def _language_of(self, path: str) -> str | None:
        language: str | None = self._setup["extensions"].get(os.path.splitext(path)[1])
        return language

    def _start(self, deadline: float) -> Server:
        folders = [f"{folder}/{each}" for folder in self._folders for each in _PROGRAMS]
        search = ":".join([*filter(os.path.isdir, folders), os.environ.get("PATH", os.defpath)])
        failures = []
        for name, *arguments in self._setup["commands"]:
            if not (program := shutil.which(name, path=search)):
                continue
            server = None
            try:
                server = Server(
                    [program, *arguments], {**os.environ, "PATH": search}, self._setup["settings"]
                )
                server.deadline = deadline
                server.initialize(uri_of(self._root), self._setup["options"])
            except (OSError, Problem) as error:
                if server:
                    server.close()
                if isinstance(error, Problem) and error.kind == "timeout":
                    raise
                failures.append(str(error))
            else:
                return server
        cause = "; ".join(failures) or "none is installed"
        raise Problem(
            "failed", f"no {self._setup['name']} language server ran: {cause}; {self._setup['remedy']}"
        )

    def _tell(self, server: Server, changes: dict[str, int]) -> None:
        """An open file counts at once, while news of one on disk may be put off."""
        events = [{"uri": uri_of(path), "type": change} for path, change in changes.items()]
        for path in [path for path in self._open if changes.get(path) == DELETED]:
            self._close(server, path)
        server.notify("workspace/didChangeWatchedFiles", {"changes": events})
        for path in filter(self._language_of, changes):
            if (text := source_of(path)) is not None:
                self.show(server, path, text)

    def _close(self, server: Server, path: str) -> None:
        del self._open[path]
        server.notify("textDocument/didClose", {"textDocument": {"uri": uri_of(path)}})

    def show(self, server: Server, path: str, text: str) -> None:
        if self._open.get(path) == text:
            return
        self._version += 1
        document = {"uri": uri_of(path), "version": self._version}
        if path in self._open:
            server.notify(
                "textDocument/didChange", {"textDocument": document, "contentChanges": [{"text": text}]}
            )
        else:
            document |= {"languageId": self._language_of(path), "text": text}
            server.notify("textDocument/didOpen", {"textDocument": document})
        self._open[path] = text

    def diagnostics(self, server: Server, path: str) -> list[dict[str, Any]]:
        if server.capabilities.get("diagnosticProvider"):
            report = server.request("textDocument/diagnostic", {"textDocument": {"uri": uri_of(path)}})
            return list((report or {}).get("items", []))
        if _has_tsserver(server):
            return _from_tsserver(server, path)
        return self._published(server, path)

    def _published(self, server: Server, path: str) -> list[dict[str, Any]]:
        """Opened anew, a file is checked anew, also if only what it imports has changed."""
        text = self._open[path]
        self._close(server, path)
        while server.listen(_QUIET_SECONDS / 4):
            pass
        server.published.clear()
        self.show(server, path, text)
        report, since = None, time.monotonic()
        while report is None or server.working or time.monotonic() - since < _QUIET_SECONDS:
            server.listen(_QUIET_SECONDS / 4)
            if server.capabilities.get("diagnosticProvider"):  # it has only now said that it can be asked
                return self.diagnostics(server, path)
            for uri, each in server.published.items():
                if (
                    each is not report
                    and path_of(uri) == path
                    and each.get("version") in (None, self._version)
                ):
                    report, since = each, time.monotonic()
        return list(report["diagnostics"])


def _has_tsserver(server: Server) -> bool:
    return _TSSERVER in server.capabilities.get("executeCommandProvider", {}).get("commands", ())


def _from_tsserver(server: Server, path: str) -> list[dict[str, Any]]:
    """typescript-language-server cannot be asked in the standard way, and never says that it is done."""
    replies = [
        server.request(
            "workspace/executeCommand", {"command": _TSSERVER, "arguments": [kind, {"file": uri_of(path)}]}
        )
        for kind in ("syntacticDiagnosticsSync", "semanticDiagnosticsSync")
    ]
    return [
        {
            "range": {"start": {"line": each["start"]["line"] - 1, "character": each["start"]["offset"] - 1}},
            "severity": 1 if each["category"] == "error" else 2,
            "message": each["text"],
            "code": each.get("code"),
        }
        for reply in replies
        for each in reply["body"]
    ]
