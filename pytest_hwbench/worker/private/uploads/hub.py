"""Hold back changes to the Hugging Face Hub, in the HTTP session that all of its client shares.

A request that isn't known to be a read is answered here, as the Hub would answer it. An uploaded
file is never served back: the client would put it in the download cache, which outlives the launch.
"""

import io
import json
import re
import sys
from functools import wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

from ..addresses import HUB_KINDS
from .guard import Guard, append_line, read_lines

_COMMIT = "0" * 40
_PULL_REQUEST = 999_999_999  # No real repository has one with this number.
_DATE = "1970-01-01T00:00:00.000Z"
_DEPLOYMENTS = "https://api.endpoints.huggingface.cloud"  # Older clients have no constant for it.

_KIND = "|".join(["models", *HUB_KINDS])
_REPO = r"(?P<id>[^/]+/[^/]+)"
_API_URL = re.compile(rf"(?P<server>.+?)/api/(?P<kind>{_KIND})/{_REPO}(?P<action>/.*|)")
_GIT_URL = re.compile(
    rf"(?P<server>.+?)/((?P<kind>{_KIND})/)?{_REPO}(?P<action>(\.git/info/lfs|/resolve)/.*)"
)
_REPOS_URL = re.compile(r"(?P<server>.+?)/api/repos(?P<action>/.*)")
_HARMLESS_POSTS = re.compile(
    # complete_multipart ends an upload, whose address only the real Hub gives out.
    r"/api/(validate-yaml$|complete_multipart|\w+(/[^/]+){1,2}/paths-info(/|$))"
)


def patch_http(module: Any, guard: Guard) -> None:
    get_session = module.get_session
    constants = import_module("huggingface_hub.constants")

    # The session is replaced after a fork, and whenever the job supplies its own.
    @wraps(get_session)
    def get_guarded_session() -> Any:
        session = get_session()
        if not isinstance(session.send, _GuardedSend):
            session.send = _GuardedSend(session.send, session.get, guard, constants)
        return session

    module.get_session = get_guarded_session


def patch_xet(module: Any, guard: Guard) -> None:
    """Hold back Xet's native uploads, which a bucket's files take without asking the Hub."""
    # Older clients get Xet's write token through the HTTP session, and are stopped there.
    if not hasattr(module, "get_xet_session"):
        return
    get_xet_session = module.get_xet_session

    @wraps(get_xet_session)
    def get_guarded_session(*arguments: Any, **keywords: Any) -> Any:
        return _GuardedXet(get_xet_session(*arguments, **keywords), guard)

    module.get_xet_session = get_guarded_session


class _Repo:
    """A repository or a bucket, and what this launch believes that it created there."""

    def __init__(self, guard: Guard, server: str, kind: str | None, repo_id: str) -> None:
        self.id = repo_id
        self.kind = (kind or "model").removesuffix("s")
        path = repo_id if self.kind == "model" else f"{self.kind}s/{repo_id}"
        self.address = f"hf://{path}"
        self.url = f"{server}/{path}"
        self.is_writable = guard.allows(self.address, self.url)
        self._notes = guard.folder / "hub" / quote(path, safe="")

    def note_created(self, revision: str = "") -> None:
        append_line(self._notes, revision)

    def was_created(self) -> bool:
        return "" in read_lines(self._notes)

    def has_own_revision(self, action: str) -> bool:
        """Return whether the rest of a URL names a revision that only this launch knows."""
        revisions = read_lines(self._notes) - {""}
        revisions |= {_COMMIT, f"refs/pr/{_PULL_REQUEST}"}
        return any(unquote(segment) in revisions for segment in action.split("/"))


class _GuardedSend:
    """Takes the place of `send` in a session of httpx, or of requests in older clients."""

    def __init__(self, send: Any, get: Any, guard: Guard, constants: Any) -> None:
        self._send = send
        self._get = get
        self._guard = guard
        self._constants = constants

    def __call__(self, request: Any, **options: Any) -> Any:
        url = str(request.url).partition("?")[0]
        place = _API_URL.fullmatch(url) or _REPOS_URL.fullmatch(url) or _GIT_URL.fullmatch(url)
        if _is_read(request, url):
            response = self._send(request, **options)
            if place and place.re is not _REPOS_URL and response.status_code in (401, 404):
                return self._read_own_change(request, response, place)
            return response

        if place is None:
            # The session also calls models, and sends the bytes of uploads that were allowed.
            server = self._managing_server(url)
            if server is None or self._guard.allows(server):
                return self._send(request, **options)
            self._guard.record(server)
            return _response(request, {})

        repos = self._changed_repos(request, place)
        held = [repo for repo in repos if not repo.is_writable]
        if not held:
            return self._send(request, **options)
        for repo in held:
            self._guard.record(repo.address)
        return _response(request, _pretend(request, repos[-1], place["action"]))

    def _managing_server(self, url: str) -> str | None:
        """Return the server, if a URL changes something other than a repository on it."""
        hub: str = self._constants.ENDPOINT
        if url.startswith((f"{hub}/api/", f"{hub}/uploads")):
            return hub
        deployments: str = getattr(self._constants, "INFERENCE_ENDPOINTS_ENDPOINT", _DEPLOYMENTS)
        if url.startswith(deployments):
            return deployments
        return None

    def _changed_repos(self, request: Any, place: re.Match[str]) -> list[_Repo]:
        server, action = place["server"], place["action"]
        if place.re is _REPOS_URL:
            body = _json_body(request)
            kind = body.get("type")
            if "fromRepo" in body:
                names = [body["fromRepo"], body["toRepo"]]
            else:
                names = [f"{body.get('organization') or 'me'}/{body.get('name')}"]
        elif action == "/duplicate":
            kind, names = place["kind"], [_json_body(request)["repository"]]
        elif action == "/lfs-files/duplicate":
            target = _json_body(request)["target"]
            kind, names = target["type"], [target["name"]]
        else:
            kind, names = place["kind"], [place["id"]]

        repos = []
        for name in names:
            owner, _, repo_name = name.rpartition("/")
            # Trainer, by default, leaves it to the Hub to put the user's name in front.
            if owner in ("", "me"):
                owner = self._user_name(request, server)
            repos.append(_Repo(self._guard, server, kind, f"{owner}/{repo_name}"))
        return repos

    def _user_name(self, request: Any, server: str) -> str:
        headers = {"authorization": request.headers.get("authorization", "")}
        try:
            return str(self._get(f"{server}/api/whoami-v2", headers=headers).json()["name"])
        except Exception:  # A machine that only measures may have no token, or no network.
            return "me"

    def _read_own_change(self, request: Any, response: Any, place: re.Match[str]) -> Any:
        """Show what the launch created, and the Hub lacks, as existing and empty."""
        repo = _Repo(self._guard, place["server"], place["kind"], place["id"])
        action = place["action"]
        error = response.headers.get("X-Error-Code")
        if action == f"/discussions/{_PULL_REQUEST}":
            response.close()
            return _response(request, _pull_request(repo))
        if error == "RevisionNotFound":
            is_own = repo.has_own_revision(action)
        else:
            is_own = error in (None, "RepoNotFound") and repo.was_created()
        if not is_own:
            return response

        response.close()
        return _read_empty(request, repo, action)


def _read_empty(request: Any, repo: _Repo, action: str) -> Any:
    """Return the Hub's response to a read of a repository that has no files."""
    verb, _, argument = action.removeprefix("/").partition("/")
    # A revision comes first, then a folder. A bucket has neither, and lists any prefix.
    lists_a_folder = verb == "tree" and "/" in argument and repo.kind != "bucket"
    if verb == "resolve" or lists_a_folder:
        message = f"hwbench held back any upload. To read it back: --hw-writable {repo.address}"
        headers = {"X-Error-Code": "EntryNotFound", "X-Error-Message": message}
        return _response(request, {}, 404, headers)
    if verb in ("tree", "paths-info"):
        return _response(request, [])
    if verb == "commits":
        commit = {"id": _COMMIT, "authors": [], "date": _DATE, "title": "", "message": ""}
        return _response(request, [commit])
    if verb == "refs":
        return _response(request, {"branches": [], "converts": [], "pullRequests": [], "tags": []})
    info = {"id": repo.id, "sha": _COMMIT, "private": True, "createdAt": _DATE}
    return _response(request, info | {"siblings": [], "size": 0, "totalFiles": 0})


def _is_read(request: Any, url: str) -> bool:
    if request.method in ("GET", "HEAD", "OPTIONS"):
        return "/xet-write-token/" not in f"{url}/"
    if url.endswith(".git/info/lfs/objects/batch"):
        return _json_body(request).get("operation") == "download"
    return request.method == "POST" and bool(_HARMLESS_POSTS.search(urlsplit(url).path))


def _pretend(request: Any, repo: _Repo, action: str) -> Any:
    """Return the body of the Hub's answer to a change that succeeded."""
    verb, _, argument = action.removeprefix("/").partition("/")
    if verb == "preupload":
        # The client neither reads nor sends a file that the Hub says to ignore.
        paths = [file["path"] for file in _json_body(request)["files"]]
        modes = [{"path": path, "uploadMode": "lfs", "shouldIgnore": True} for path in paths]
        return {"files": modes}
    if action.endswith("/objects/batch"):
        # An object with no actions is one that the Hub has already.
        return {"objects": _json_body(request)["objects"]}

    if request.method == "POST":
        if verb in ("", "create", "duplicate", "move"):
            repo.note_created()
        elif verb == "branch":
            repo.note_created(unquote(argument))
        elif verb == "tag":
            repo.note_created(_json_body(request)["tag"])
    return {
        "url": repo.url,
        "commitUrl": f"{repo.url}/commit/{_COMMIT}",
        "commitOid": _COMMIT,
        "pullRequestUrl": f"{repo.url}/discussions/{_PULL_REQUEST}",
        "num": _PULL_REQUEST,
    }


def _pull_request(repo: _Repo) -> dict[str, Any]:
    return {
        "num": _PULL_REQUEST,
        "title": "Held back by hwbench",
        "status": "draft",
        "createdAt": _DATE,
        "repo": {"name": repo.id, "type": repo.kind},
        "isPullRequest": True,
        "changes": {"base": "refs/heads/main"},
        "filesWithConflicts": [],
        "events": [],
    }


def _json_body(request: Any) -> dict[str, Any]:
    content = request.read() if hasattr(request, "read") else request.body
    return dict(json.loads(content or "{}"))


def _response(
    request: Any, body: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Any:
    library = sys.modules[type(request).__module__.partition(".")[0]]
    if library.__name__ != "requests":
        return library.Response(status, headers=headers, json=body, request=request)
    response = library.Response()
    response.status_code = status
    response.headers.update(headers or {})
    response.raw = io.BytesIO(json.dumps(body).encode())
    response.request = request
    response.url = request.url
    return response


class _GuardedXet:
    def __init__(self, session: Any, guard: Guard) -> None:
        self._session = session
        self._guard = guard

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def new_upload_commit(self, *arguments: Any, **keywords: Any) -> Any:
        place = _API_URL.fullmatch(keywords.get("token_refresh_url") or "")
        if place is None:
            raise PermissionError("hwbench can't tell where this Xet upload goes, and refuses it")
        repo = _Repo(self._guard, place["server"], place["kind"], place["id"])
        if repo.is_writable:
            return self._session.new_upload_commit(*arguments, **keywords)
        self._guard.record(repo.address)
        return _HeldXetUpload()


class _HeldXetUpload:
    """Stands for a Xet upload, and for each file in it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def start_upload_file(self, *_: Any, **__: Any) -> Self:
        return self

    start_upload_bytes = start_upload_file

    def result(self) -> SimpleNamespace:
        digest = "0" * 64
        return SimpleNamespace(xet_info=SimpleNamespace(hash=digest, sha256=digest, file_size=0))
