"""Just enough of the Hugging Face Hub, S3, MLflow and W&B for their real clients, on loopback."""

import gzip
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "a" * 40


class Server(ThreadingHTTPServer):
    """Serves in a thread while it is entered. `writes` lists the changes that reached it."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.writes = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        url = urlsplit(self.path)
        self.query = parse_qs(url.query, keep_blank_values=True)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer(unquote(url.path))

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def reply(self, body=b"", status=200, headers=None):
        if isinstance(body, dict | list):
            body = json.dumps(body)
        if isinstance(body, str):
            body = body.encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(Handler):
    """Has one repository, org/real, with one file."""

    def answer(self, path):
        is_write = self.command not in ("GET", "HEAD") or "xet-write-token" in path
        if path == "/api/validate-yaml":
            return self.reply({})
        if is_write and "/paths-info" not in path:
            self.server.writes.append(f"{self.command} {path}")
            return self.write(path)

        if path == "/api/whoami-v2":
            return self.reply({"name": "ada"})
        if "org/real" not in path:
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        if "/revision/" in path and not path.endswith(("/main", COMMIT)):
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if path.endswith("/config.json"):
            return self.reply("real", headers={"ETag": '"1"', "X-Repo-Commit": COMMIT})
        if "/resolve/" in path or "/discussions/" in path:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        if "/tree/" in path or "/paths-info" in path:
            return self.reply([{"type": "file", "path": "config.json", "size": 4, "oid": "1"}])
        return self.reply({"id": "org/real", "sha": COMMIT})

    def write(self, path):
        if "xet-write-token" in path:
            return self.reply({}, 403)
        if "/preupload/" in path:
            files = json.loads(self.body)["files"]
            for file in files:
                mode = "lfs" if file["path"].endswith(".bin") else "regular"
                file.update(uploadMode=mode, shouldIgnore=False)
            return self.reply({"files": files})
        if path.endswith("/objects/batch"):
            objects = json.loads(self.body)["objects"]
            for entry in objects:
                entry["actions"] = {"upload": {"href": f"{self.server.url}/storage"}}
            return self.reply({"objects": objects})
        url = f"{self.server.url}/org/real"
        return self.reply({"url": url, "commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT})


class S3(Handler):
    """Has one bucket, with the objects data/real and data/old. Writes change nothing."""

    def answer(self, path):
        objects = {"data/old": b"old", "data/real": b"real"}
        bucket, _, key = path.removeprefix("/").partition("/")
        if self.command not in ("GET", "HEAD"):
            self.server.writes.append(f"{self.command} {path}")
            if "delete" in self.query:
                self.server.writes[-1] += f" {self.body.decode()}"
            result = "<Result><UploadId>1</UploadId></Result>"
            return self.reply(result, headers={"ETag": '"1"'})

        if bucket != "bucket":
            return self.reply("<Error><Code>NoSuchBucket</Code></Error>", 404)
        if key in objects:
            etag = hashlib.md5(objects[key]).hexdigest()
            return self.reply(objects[key], headers={"ETag": f'"{etag}"'})
        if key:
            return self.reply("<Error><Code>NoSuchKey</Code></Error>", 404)

        prefix = self.query.get("prefix", [""])[0]
        listing = ""
        for key, content in objects.items():
            if key.startswith(prefix):
                listing += f"<Contents><Key>{key}</Key><Size>{len(content)}</Size></Contents>"
        return self.reply(f"<List><IsTruncated>false</IsTruncated>{listing}</List>")


class Mlflow(Handler):
    def answer(self, path):
        if self.command != "GET":
            self.server.writes.append(path)
        info = {"run_id": "a" * 32, "experiment_id": "0", "lifecycle_stage": "active"}
        self.reply({"run": {"info": info}, "run_info": info})


class Wandb(Handler):
    def answer(self, path):
        body = self.body
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if b"mutation" in body or path != "/graphql":
            self.server.writes.append(path)
        project = {"name": "project", "entity": {"name": "ada"}}
        run = {"id": "1", "name": "run", "displayName": "run", "project": project}
        viewer = {"id": "1", "entity": "ada", "username": "ada"}
        uploads = {"runID": "1", "uploadHeaders": [], "files": []}
        data = {"viewer": viewer, "upsertBucket": {"bucket": run}, "createRunFiles": uploads}
        self.reply({"data": data}, headers={"Content-Type": "application/json"})
