"""Hold back writes to S3, at the one method through which botocore makes every call.

boto3 calls it and s3fs awaits it. So that one piece of code serves both, a call is answered by a
generator. It yields each function that needs the network, and is sent that function's result.
"""

import io
from collections.abc import AsyncIterator, Callable, Generator
from functools import partial, wraps
from inspect import signature
from pathlib import Path
from typing import IO, Any

from .guard import Guard
from .s3_objects import CHUNK_BYTES, HeldBucket, HeldObject

Fields = dict[str, Any]
Step = Callable[[], Any]
Steps = Generator[Step, Any, Fields]

_KEPT_DETAILS: tuple[str, ...] = ("ContentEncoding", "ContentType", "Metadata")


def patch_botocore(module: Any, guard: Guard) -> None:
    make_api_call = module.BaseClient._make_api_call

    @wraps(make_api_call)
    def guarded(client: Any, operation_name: str, api_params: Fields) -> Any:
        if not _is_s3(client):
            return make_api_call(client, operation_name, api_params)
        from botocore.response import StreamingBody

        s3 = _GuardedS3(guard, client, partial(make_api_call, client), StreamingBody)
        steps = s3.answer(operation_name, api_params)
        try:
            step = next(steps)
            while True:
                try:
                    result = step()
                except Exception as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as end:
            return end.value

    module.BaseClient._make_api_call = guarded


def patch_aiobotocore(module: Any, guard: Guard) -> None:
    make_api_call = module.AioBaseClient._make_api_call

    @wraps(make_api_call)
    async def guarded(client: Any, operation_name: str, api_params: Fields) -> Any:
        if not _is_s3(client):
            return await make_api_call(client, operation_name, api_params)

        s3 = _GuardedS3(guard, client, partial(make_api_call, client), _AsyncBody)
        steps = s3.answer(operation_name, api_params)
        try:
            step = next(steps)
            while True:
                try:
                    result = await step()
                except Exception as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as end:
            return end.value

    module.AioBaseClient._make_api_call = guarded


def patch_boto3_crt(module: Any, guard: Guard) -> None:
    """Tell each of boto3's native transfer managers which client it stands for."""
    create = module.create_crt_transfer_manager

    @wraps(create)
    def create_with_client(client: Any, *arguments: Any, **keywords: Any) -> Any:
        manager = create(client, *arguments, **keywords)
        if manager is not None:
            manager.hwbench_client = client
        return manager

    module.create_crt_transfer_manager = create_with_client


def patch_crt(module: Any, guard: Guard) -> None:
    """Send held-back transfers through botocore, which the native client goes around.

    Other transfers stay native, since their speed is part of the job's.
    """

    def reroute(name: str) -> None:
        native = getattr(module.CRTTransferManager, name)

        @wraps(native)
        def transfer(manager: Any, *arguments: Any, **keywords: Any) -> Any:
            given = signature(native).bind(manager, *arguments, **keywords).arguments
            bucket, key = given["bucket"], given["key"]
            address = f"s3://{bucket}/{key}"
            if name == "download":
                is_real = HeldBucket(guard.folder, bucket).find(key) is None
            else:
                is_real = guard.allows(address)
            if is_real:
                return native(manager, *arguments, **keywords)
            if not hasattr(manager, "hwbench_client"):
                raise PermissionError(_refusal("a transfer that bypasses boto3", address))

            from s3transfer.manager import TransferManager

            with TransferManager(manager.hwbench_client) as classic:
                return getattr(classic, name)(*arguments, **keywords)

        setattr(module.CRTTransferManager, name, transfer)

    for name in ("upload", "download", "delete"):
        reroute(name)


def _is_s3(client: Any) -> bool:
    return bool(client.meta.service_model.service_name == "s3")


def _refusal(what: str, address: str) -> str:
    return f"hwbench can't hold back {what}. To make it real, pass --hw-writable {address}"


def _success(**fields: Any) -> Fields:
    return {"ResponseMetadata": {"HTTPStatusCode": 200, "HTTPHeaders": {}}, **fields}


class _GuardedS3:
    """S3 as a launch sees it: the real buckets, with the launch's own writes on top."""

    def __init__(
        self,
        guard: Guard,
        client: Any,
        send: Callable[[str, Fields], Any],
        body_type: Callable[[IO[bytes], int], Any],
    ) -> None:
        self._guard = guard
        self._client = client
        self._send = send
        self._body_type = body_type

    def answer(self, operation: str, params: Fields) -> Steps:
        method = self._client.meta.service_model.operation_model(operation).http["method"]
        is_read = method in ("GET", "HEAD") or operation == "SelectObjectContent"
        if "Bucket" not in params:
            # One of the job's event handlers may add the bucket later, out of our sight.
            if not is_read:
                raise PermissionError(f"hwbench refuses S3's {operation} without a Bucket argument")
            return (yield from self._real(operation, params))

        bucket = HeldBucket(self._guard.folder, params["Bucket"])
        if is_read:
            return (yield from self._read(operation, params, bucket))
        if operation == "DeleteObjects":
            return (yield from self._delete_several(params, bucket))
        if self._holds_back(bucket, params.get("Key", "")):
            return (yield from self._write(operation, params, bucket))

        if "CopySource" in params:
            source = _copy_source(params)
            # The real source is missing, or is not what the job believes that it is copying.
            if HeldBucket(self._guard.folder, source["Bucket"]).find(source["Key"]):
                address = f"s3://{source['Bucket']}/{source['Key']}"
                raise PermissionError(_refusal("the source of a real copy", address))
        return (yield from self._real(operation, params))

    def _real(self, operation: str, params: Fields) -> Steps:
        response: Fields = yield partial(self._send, operation, params)
        return response

    def _holds_back(self, bucket: HeldBucket, key: str) -> bool:
        place = f"{bucket.name}/{key}"
        if self._guard.allows(f"s3://{place}", f"{self._client.meta.endpoint_url}/{place}"):
            return False
        self._guard.record(f"s3://{place}")
        return True

    def _write(self, operation: str, params: Fields, bucket: HeldBucket) -> Steps:
        key = params.get("Key", "")
        details = {name: params[name] for name in _KEPT_DETAILS if name in params}
        if operation in ("PutObject", "CopyObject"):
            file = yield from self._receive(params, bucket)
            etag = bucket.put(key, file, details)
            return _success(ETag=etag, CopyObjectResult={"ETag": etag})
        if operation in ("UploadPart", "UploadPartCopy"):
            file = yield from self._receive(params, bucket)
            etag = bucket.put_part(params["UploadId"], params["PartNumber"], file)
            return _success(ETag=etag, CopyPartResult={"ETag": etag})
        if operation == "CreateMultipartUpload":
            return _success(Bucket=bucket.name, Key=key, UploadId=bucket.start_upload(details))
        if operation == "CompleteMultipartUpload":
            numbers = [part["PartNumber"] for part in params["MultipartUpload"]["Parts"]]
            etag = bucket.complete_upload(params["UploadId"], key, numbers)
            return _success(Bucket=bucket.name, Key=key, ETag=etag)

        if operation == "DeleteObject":
            bucket.delete(key)
        elif operation == "CreateBucket":
            bucket.create()
        return _success()

    def _receive(self, params: Fields, bucket: HeldBucket) -> Generator[Step, Any, Path]:
        """Save the bytes that a call sends or copies, and return their file."""
        path = bucket.new_file()
        if "CopySource" not in params:
            _save(params.get("Body", b""), path)
            return path

        source = _copy_source(params)
        source_bucket = HeldBucket(self._guard.folder, source["Bucket"])
        response = yield from self._read("GetObject", source, source_bucket)
        with path.open("wb") as file:
            while chunk := (yield partial(response["Body"].read, CHUNK_BYTES)):
                file.write(chunk)
        return path

    def _delete_several(self, params: Fields, bucket: HeldBucket) -> Steps:
        real, held = [], []
        for target in params["Delete"]["Objects"]:
            if self._holds_back(bucket, target["Key"]):
                bucket.delete(target["Key"])
                held.append(target)
            else:
                real.append(target)

        response = _success()
        if real:
            only_real = {**params, "Delete": {**params["Delete"], "Objects": real}}
            response = yield from self._real("DeleteObjects", only_real)
        if held:
            response["Deleted"] = [*response.get("Deleted", []), *held]
        return response

    def _read(self, operation: str, params: Fields, bucket: HeldBucket) -> Steps:
        if not bucket.is_changed():
            return (yield from self._real(operation, params))
        if operation in ("GetObject", "HeadObject") and "VersionId" not in params:
            held = bucket.find(params["Key"])
            if held is not None:
                return self._read_held(operation, params, held)
        if operation not in ("HeadBucket", "ListObjects", "ListObjectsV2"):
            return (yield from self._real(operation, params))

        try:
            response = yield from self._real(operation, params)
        except self._client.exceptions.ClientError as error:
            # The job may have created the bucket.
            if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
                raise
            response = _success(IsTruncated=False)
        if operation != "HeadBucket":
            bucket.amend_listing(params, response)
        return response

    def _read_held(self, operation: str, params: Fields, held: HeldObject) -> Fields:
        if held.file is None:
            # As on S3, where the answer to HEAD has no body to name the error in.
            code = "NoSuchKey" if operation == "GetObject" else "404"
            error = {
                "Error": {"Code": code, "Message": "This launch deleted the object."},
                "ResponseMetadata": {"HTTPStatusCode": 404},
            }
            raise self._client.exceptions.from_code(code)(error, operation)

        size = held.size
        response = _success(ContentLength=size, ETag=held.etag, Metadata={})
        response.update(held.details, LastModified=held.modified)
        if operation == "HeadObject":
            return response

        content: IO[bytes] = held.file.open("rb")
        if params.get("Range"):
            start, stop = _byte_range(params["Range"], size)
            with content:
                content.seek(start)
                piece = content.read(stop - start)
            content = io.BytesIO(piece)
            response["ContentLength"] = len(piece)
            response["ContentRange"] = f"bytes {start}-{stop - 1}/{size}"
        response["Body"] = self._body_type(content, response["ContentLength"])
        return response


def _save(body: Any, path: Path) -> None:
    if isinstance(body, str):
        body = body.encode()
    if not hasattr(body, "read"):
        path.write_bytes(body)
        return
    # s3transfer reports progress to the job only after this signal, which sending would give.
    if hasattr(body, "signal_transferring"):
        body.signal_transferring()
    with path.open("wb") as file:
        while chunk := body.read(CHUNK_BYTES):
            file.write(chunk)


def _copy_source(params: Fields) -> Fields:
    """Return the parameters with which GetObject reads what a call copies."""
    source = params["CopySource"]
    if isinstance(source, str):
        path, _, version = source.lstrip("/").partition("?versionId=")
        bucket, _, key = path.partition("/")
        source = {"Bucket": bucket, "Key": key, "VersionId": version}
    source = {**source, "Range": params.get("CopySourceRange")}
    return {name: value for name, value in source.items() if value}


def _byte_range(header: str, size: int) -> tuple[int, int]:
    """Return the start and stop of a range such as `bytes=0-99`, `bytes=100-` or `bytes=-8`."""
    first, _, last = header.removeprefix("bytes=").partition("-")
    if not first:
        return max(size - int(last), 0), size
    start = min(int(first), size)
    if not last:
        return start, size
    return start, min(int(last) + 1, size)


class _AsyncBody:
    """A held-back object's bytes, read as aiobotocore's are."""

    def __init__(self, content: IO[bytes], length: int) -> None:
        self._content = content

    async def read(self, amt: int | None = None) -> bytes:
        return self._content.read(-1 if amt is None else amt)

    async def iter_chunks(self, chunk_size: int = CHUNK_BYTES) -> AsyncIterator[bytes]:
        while chunk := self._content.read(chunk_size):
            yield chunk

    def close(self) -> None:
        self._content.close()

    async def __aenter__(self) -> "_AsyncBody":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
