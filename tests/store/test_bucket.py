import hashlib
import json
import random
import socket
import sys

import pytest

from djl_neo.errors import InputError
from djl_neo.store.bucket import Bucket, BucketError
from tests.command_line import contents
from tests.s3_server import BUCKET, object_keys, point_boto3_at, running_s3

KIND, KEY = "checkpoints", "ab12" * 8
FILES = {"config.json": b"{}", "copy.json": b"{}", "empty": b"", "nested/weights é.bin": bytes(range(256)) * 40}
WEIGHTS = f"cache/{KIND}/{KEY}/files/{hashlib.sha256(FILES['nested/weights é.bin']).hexdigest()}"
LISTING = f"cache/{KIND}/{KEY}/entry.json"


def write_entry(folder, files=FILES):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    listed = {name: {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)} for name, data in files.items()}
    entry = {"format_version": 1, "kind": KIND, "key": KEY, "inputs": {"data": "1"}, "files": listed}
    (folder / "entry.json").write_text(json.dumps(entry))
    return folder


@pytest.mark.parametrize(
    ("url", "location"),
    [("s3://b", "s3://b/k/1"), ("s3://b/", "s3://b/k/1"), (" S3://b/x/y/ ", "s3://b/x/y/k/1")],
)
def test_spellings_of_an_address(url, location):
    assert Bucket(url).location("k", "1") == location


@pytest.mark.parametrize("url", ["s3://", "s3:///prefix", "s3://two words/x"])
def test_an_address_without_a_bucket_is_refused(url):
    with pytest.raises(InputError, match="build_cache_dir"):
        Bucket(url)


def test_an_unreachable_bucket_is_a_bucket_error(monkeypatch, tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        point_boto3_at(monkeypatch, f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(BucketError, match=r"Cannot download s3://fleet/checkpoints/(ab12)+: Could not connect"):
            Bucket("s3://fleet").download(KIND, KEY, tmp_path)


@pytest.mark.oracle
class TestAgainstMoto:
    @pytest.fixture(autouse=True)
    def s3(self, monkeypatch):
        with running_s3(monkeypatch) as client:
            yield client

    @pytest.fixture
    def bucket(self):
        return Bucket(f"s3://{BUCKET}/cache")

    @pytest.fixture
    def entry(self, tmp_path):
        return write_entry(tmp_path / "entry")

    @pytest.fixture
    def target(self, tmp_path):
        (tmp_path / "target").mkdir()
        return tmp_path / "target"

    def test_an_entry_round_trips_and_is_listed_and_removed(self, s3, bucket, entry, target):
        s3.put_object(Bucket=BUCKET, Key=f"cache/{KIND}/training-run/step-100.pt", Body=b"not ours")
        assert not bucket.download(KIND, KEY, target)
        bucket.upload(KIND, KEY, entry)

        assert bucket.download(KIND, KEY, target)
        assert contents(target, but=["entry.json"]) == FILES
        assert json.loads((target / "entry.json").read_text()) == json.loads((entry / "entry.json").read_text())
        [listed] = bucket.entries()
        assert (listed.key, listed.inputs, listed.complete) == (KEY, {"data": "1"}, True)

        bucket.remove(KIND, KEY)
        assert object_keys(s3) == [f"cache/{KIND}/training-run/step-100.pt"]

    def test_a_large_file_travels_in_parts(self, s3, bucket, tmp_path, target, monkeypatch):
        monkeypatch.setattr("djl_neo.store.transfer.PART_BYTES", 5 << 20)
        monkeypatch.setitem(sys.modules, "boto3", None)  # LMI 27 has only botocore
        files = {"weights": random.Random(0).randbytes(11 << 20)}
        bucket.upload(KIND, KEY, write_entry(tmp_path / "large", files))
        [stored] = object_keys(s3, f"cache/{KIND}/{KEY}/files/")
        assert s3.head_object(Bucket=BUCKET, Key=stored)["ETag"].endswith('-3"')
        assert bucket.download(KIND, KEY, target)
        assert contents(target, but=["entry.json"]) == files

    def test_the_region_is_sagemakers(self, s3, bucket, monkeypatch):
        monkeypatch.setenv("AWS_REGION", "eu-west-1")
        assert Bucket(bucket.url)._client.meta.region_name == "eu-west-1"

    def test_an_upload_cut_short_is_no_entry(self, s3, bucket, entry, target):
        def cut(params, **_):
            if params["Key"] == WEIGHTS:
                raise ConnectionResetError("cut")

        bucket._client.meta.events.register("before-parameter-build.s3.PutObject", cut)
        with pytest.raises(BucketError, match="cut"):
            bucket.upload(KIND, KEY, entry)

        assert not bucket.download(KIND, KEY, target)
        assert [listed.complete for listed in bucket.entries()] == [False]
        bucket.remove(KIND, KEY)
        assert object_keys(s3) == []

    @pytest.mark.parametrize(
        ("key", "content", "complaint"),
        [
            (WEIGHTS, bytes(256 * 40), "weights é.bin does not match"),
            (WEIGHTS, None, "weights é.bin is missing"),
            (LISTING, b'{"format_version": 1, "ki', "entry.json cannot be read"),
            (LISTING, b'{"format_version": 2}', "has format 2"),
        ],
        ids=["changed", "missing", "cut listing", "newer format"],
    )
    def test_damage_is_detected_and_an_upload_repairs_it(self, s3, bucket, entry, target, key, content, complaint):
        bucket.upload(KIND, KEY, entry)
        if content is None:
            s3.delete_object(Bucket=BUCKET, Key=key)
        else:
            s3.put_object(Bucket=BUCKET, Key=key, Body=content)

        with pytest.raises(BucketError, match=complaint):
            bucket.download(KIND, KEY, target)
        assert list(target.iterdir()) == []

        bucket.upload(KIND, KEY, entry)
        assert bucket.download(KIND, KEY, target)

    def test_a_listing_cannot_name_a_file_outside_the_entry(self, s3, bucket, entry, target):
        bucket.upload(KIND, KEY, entry)
        listing = (entry / "entry.json").read_text().replace("copy.json", "../copy.json")
        s3.put_object(Bucket=BUCKET, Key=LISTING, Body=listing)
        with pytest.raises(BucketError, match="outside its folder"):
            bucket.download(KIND, KEY, target)
        assert not (target.parent / "copy.json").exists()

    def test_a_damaged_local_entry_is_not_published(self, s3, bucket, entry):
        (entry / "nested/weights é.bin").write_bytes(b"changed")
        with pytest.raises(BucketError, match="does not match"):
            bucket.upload(KIND, KEY, entry)
        assert LISTING not in object_keys(s3)

    def test_two_hosts_that_upload_different_bytes_leave_a_whole_entry(self, bucket, entry, tmp_path, target):
        rival = write_entry(tmp_path / "rival", {name: data + b"!" for name, data in FILES.items()})

        def overtake(params, **_):
            if params["Key"] == LISTING:
                Bucket(bucket.url).upload(KIND, KEY, rival)

        bucket._client.meta.events.register("before-parameter-build.s3.PutObject", overtake)
        bucket.upload(KIND, KEY, entry)
        assert bucket.download(KIND, KEY, target)
        assert contents(target, but=["entry.json"]) == FILES

    def test_a_missing_bucket_is_an_error_and_not_a_miss(self, target):
        with pytest.raises(BucketError, match="NoSuchBucket"):
            Bucket("s3://misspelt").download(KIND, KEY, target)
