"""The part of GitHub's documented REST API that a pull request needs, over a real git repository."""

import base64
import json
import os
import re
import subprocess

from aiohttp import web


class Problem(Exception):
    pass


class GitHub:
    def __init__(self, site, folder, token):
        self.folder, self.token, self.pulls, self.failing = folder, token, [], None
        self.site = site
        site.routes = self  # every path is ours

    def get(self, path):
        return self.handle

    def clear(self):
        self.pulls.clear()

    def git(self, *arguments, stdin=b"", status=422):
        env = os.environ | {"GIT_DIR": str(self.folder), "GIT_INDEX_FILE": f"{self.folder}/scratch-index"}
        done = subprocess.run(["git", *arguments], input=stdin, env=env, capture_output=True)
        if done.returncode:
            raise Problem(status, "Not Found" if status == 404 else done.stderr.decode())
        return done.stdout.decode().rstrip("\n")

    async def handle(self, request):
        try:
            if request.headers.get("Authorization") != f"Bearer {self.token}":
                raise Problem(401, "Bad credentials")
            if not request.headers.get("User-Agent"):
                raise Problem(403, "A User-Agent is required")
            if not (match := re.fullmatch("/repos/team/app(/.*|)", request.path)):
                raise Problem(404, "Not Found")
            if request.method == "GET":
                return web.json_response(self.read(match[1], request.query))
            if match[1] == self.failing:
                raise Problem(502, "Server Error")
            return web.json_response(self.create(match[1], json.loads(self.site.seen[-1].body)), status=201)
        except Problem as problem:
            return web.json_response({"message": problem.args[1]}, status=problem.args[0])

    def read(self, path, query):
        match path.split("/", 3)[1:]:
            case []:
                return {"default_branch": "main"}
            case ["git", "ref", name]:
                return {"object": {"sha": self.git("rev-parse", "--verify", f"refs/{name}", status=404)}}
            case ["git", "commits", sha]:
                tree, *parents = self.git("show", "-s", "--format=%T %P", sha, status=404).split()
                return {"sha": sha, "tree": {"sha": tree}, "parents": [{"sha": each} for each in parents]}
            case ["git", "trees", sha]:
                rows = re.findall(r"(\d+) (\w+) (\w+)\t([^\0]+)", self.git("ls-tree", "-z", sha, status=404))
                return {
                    "tree": [dict(zip(("mode", "type", "sha", "path"), row, strict=True)) for row in rows]
                }
            case ["compare", both]:
                return {"merge_base_commit": {"sha": self.git("merge-base", *both.split("..."), status=404)}}
            case ["pulls"]:
                return [
                    each
                    for each in self.pulls
                    if (f"team:{each['head']}", each["base"]) == (query["head"], query["base"])
                ]
        raise Problem(404, "Not Found")

    def create(self, path, body):
        match path:
            case "/git/blobs":
                assert body["encoding"] == "base64"
                return {"sha": self.blob(base64.b64decode(body["content"]))}
            case "/git/trees":
                self.git("read-tree", body["base_tree"])
                self.git(
                    "update-index", "-z", "--index-info", stdin=b"".join(map(self.index_line, body["tree"]))
                )
                return {"sha": self.git("write-tree")}
            case "/git/commits":
                parents = [f"-p{each}" for each in body["parents"]]
                return {"sha": self.git("commit-tree", body["tree"], *parents, "-m", body["message"])}
            case "/git/refs":
                self.git("update-ref", body["ref"], body["sha"], "")
                return {"ref": body["ref"]}
            case "/pulls":
                self.git("rev-parse", body["head"], body["base"], "--")
                if len(body["body"]) > 65536:
                    raise Problem(422, "Validation Failed")
                number = len(self.pulls) + 1
                self.pulls.append(
                    body | {"number": number, "html_url": f"https://a.test/team/app/pull/{number}"}
                )
                return self.pulls[-1]
        raise Problem(404, "Not Found")

    def blob(self, content):
        return self.git("hash-object", "-w", "--stdin", stdin=content)

    def index_line(self, entry):
        if ("sha" in entry) == ("content" in entry) or entry["mode"] not in ("100644", "100755", "120000"):
            raise Problem(422, "Validation Failed")
        if entry.get("sha", "") is None:
            self.git("cat-file", "-e", f":{entry['path']}")
            return f"0 {'0' * 40}\t{entry['path']}\0".encode()
        return f"{entry['mode']} {entry.get('sha') or self.blob(entry['content'].encode())}\t{entry['path']}\0".encode()
