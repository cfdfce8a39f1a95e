"""The objects that a launch wrote to a bucket or deleted from it, kept in its private folder."""

import hashlib
import json
import shutil
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class HeldObject:
    key: str
    file: Path | None
    """None for an object that the launch deleted."""
    size: int
    etag: str
    modified: datetime
    details: dict[str, Any]


class HeldBucket:
    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self._folder = folder / "s3" / _file_name(name)

    def is_changed(self) -> bool:
        return self._folder.exists()

    def create(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)

    def new_file(self) -> Path:
        self.create()
        return self._folder / uuid.uuid4().hex

    def put(self, key: str, file: Path, details: dict[str, Any]) -> str:
        """Make a file from `new_file` the object at a key, and return its ETag."""
        etag = _etag(file)
        self._describe(key, file, etag, details)
        return etag

    def delete(self, key: str) -> None:
        self._describe(key, None, "", {})

    def start_upload(self, details: dict[str, Any]) -> str:
        """Start an upload in parts, and return its id."""
        upload = self.new_file()
        upload.write_text(json.dumps(details))
        return upload.name

    def put_part(self, upload_id: str, number: int, file: Path) -> str:
        return _etag(file.replace(self._part(upload_id, number)))

    def complete_upload(self, upload_id: str, key: str, numbers: Sequence[int]) -> str:
        file = self.new_file()
        with file.open("wb") as whole:
            for number in numbers:
                part = self._part(upload_id, number)
                with part.open("rb") as content:
                    shutil.copyfileobj(content, whole, CHUNK_BYTES)
                part.unlink()
        # As on S3, the ETag of an object made of parts is not a digest of its bytes.
        etag = f'"{file.name}-{len(numbers)}"'
        details = json.loads((self._folder / upload_id).read_text())
        self._describe(key, file, etag, details)
        return etag

    def find(self, key: str) -> HeldObject | None:
        """Return what the launch left at a key, or None if the real object stands."""
        try:
            return self._load(self._description(key))
        except FileNotFoundError:
            return None

    def amend_listing(self, params: dict[str, Any], page: dict[str, Any]) -> None:
        """Change a page of the real bucket's listing to show the launch's writes."""
        prefix = params.get("Prefix", "")
        delimiter = params.get("Delimiter")
        start_after = params.get("StartAfter", "")
        changed = [self._load(description) for description in self._folder.glob("*.json")]

        own_objects = []
        own_folders = set()
        for held in changed:
            if held.file is None or not held.key.startswith(prefix) or held.key <= start_after:
                continue
            rest = held.key.removeprefix(prefix)
            if delimiter and delimiter in rest:
                own_folders.add(prefix + rest.partition(delimiter)[0] + delimiter)
                continue
            entry = {"Key": held.key, "Size": held.size, "ETag": held.etag}
            own_objects.append(entry | {"LastModified": held.modified, "StorageClass": "STANDARD"})

        changed_keys = {held.key for held in changed}
        objects = [entry for entry in page.pop("Contents", []) if entry["Key"] not in changed_keys]
        folders = {entry["Prefix"] for entry in page.pop("CommonPrefixes", [])} - own_folders
        # They go on the first page only, so that a whole listing has each of them once.
        if not params.get("ContinuationToken") and not params.get("Marker"):
            objects += own_objects
            folders |= own_folders

        # S3 leaves out an empty list, and jobs test for that.
        if objects:
            page["Contents"] = sorted(objects, key=lambda entry: entry["Key"])
        if folders:
            page["CommonPrefixes"] = [{"Prefix": folder} for folder in sorted(folders)]
        page["KeyCount"] = len(objects) + len(folders)

    def _part(self, upload_id: str, number: int) -> Path:
        return self._folder / f"{_file_name(upload_id)}.{number}"

    def _description(self, key: str) -> Path:
        return self._folder / f"{_file_name(key)}.json"

    def _describe(self, key: str, file: Path | None, etag: str, details: dict[str, Any]) -> None:
        fields = {"key": key, "etag": etag, "details": details, "modified": time.time()}
        if file is None:
            fields.update(file=None, size=0)
        else:
            fields.update(file=str(file), size=file.stat().st_size)

        previous = self.find(key)
        # Renamed into place, so that another rank never reads half of it.
        draft = self.new_file()
        draft.write_text(json.dumps(fields))
        draft.replace(self._description(key))
        if previous and previous.file:
            previous.file.unlink(missing_ok=True)

    def _load(self, description: Path) -> HeldObject:
        fields = json.loads(description.read_text())
        fields["modified"] = datetime.fromtimestamp(fields["modified"], UTC)
        if fields["file"]:
            fields["file"] = Path(fields["file"])
        return HeldObject(**fields)


def _file_name(name: str) -> str:
    """A key may hold any character, and be longer than a file's name can be."""
    return hashlib.sha256(name.encode()).hexdigest()


def _etag(file: Path) -> str:
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False))
    return f'"{digest.hexdigest()}"'
