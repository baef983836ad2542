"""Copies files to and from S3, large ones in parallel parts. LMI's images have botocore, but not s3transfer."""

import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

FILES_AT_ONCE = 4
PARTS_AT_ONCE = 8
PART_BYTES = 32 << 20
MAX_PARTS = 10_000  # S3's limit
READ_ATTEMPTS = 3  # botocore repeats a request that fails, but not one whose body breaks off

Item = TypeVar("Item")
Result = TypeVar("Result")


def s3_client() -> Any:
    import botocore.session
    from botocore.config import Config

    # botocore's own limits would spend minutes of the startup time on a bucket that cannot be reached.
    config = Config(connect_timeout=5, retries={"mode": "standard"}, max_pool_connections=FILES_AT_ONCE * PARTS_AT_ONCE)
    # SageMaker sets AWS_REGION, and botocore reads only AWS_DEFAULT_REGION.
    return botocore.session.Session().create_client("s3", os.environ.get("AWS_REGION") or None, config=config)


def download(client: Any, bucket: str, key: str, path: Path) -> None:
    from botocore.exceptions import HTTPClientError, IncompleteReadError

    size = client.head_object(Bucket=bucket, Key=key)["ContentLength"]
    path.write_bytes(b"")

    def fetch(start: int, attempts: int = READ_ATTEMPTS) -> None:
        reply = client.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{min(start + PART_BYTES, size) - 1}")
        try:
            with closing(reply["Body"]) as body, path.open("r+b") as file:
                file.seek(start)
                shutil.copyfileobj(body, file, 1 << 20)
        except (HTTPClientError, IncompleteReadError):
            if attempts == 1:
                raise
            fetch(start, attempts - 1)

    in_parallel(fetch, range(0, size, PART_BYTES), PARTS_AT_ONCE)


def upload(client: Any, bucket: str, key: str, path: Path) -> None:
    size = path.stat().st_size
    if size <= PART_BYTES:
        client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        return
    step = max(PART_BYTES, -(-size // MAX_PARTS))
    place = {"Bucket": bucket, "Key": key}
    place["UploadId"] = client.create_multipart_upload(**place)["UploadId"]

    def send(start: int) -> dict[str, Any]:
        with path.open("rb") as file:
            file.seek(start)
            reply = client.upload_part(**place, PartNumber=start // step + 1, Body=file.read(step))
        return {"PartNumber": start // step + 1, "ETag": reply["ETag"]}

    try:
        parts = in_parallel(send, range(0, size, step), PARTS_AT_ONCE)
        client.complete_multipart_upload(**place, MultipartUpload={"Parts": parts})
    except BaseException:
        with suppress(Exception):  # report the upload's failure, not this one
            client.abort_multipart_upload(**place)
        raise


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], at_once: int = FILES_AT_ONCE) -> list[Result]:
    """Maps `work` over the items in threads. After a failure no further item starts, and those under way finish."""
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
