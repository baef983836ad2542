"""Data in S3, against moto's server on loopback."""

import gzip
import uuid

import pytest

from djl_neo.calibration.source import find_data
from djl_neo.errors import NeoError
from tests.s3_server import running_s3
from tests.vision_models import picture

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as monkeypatch, running_s3(monkeypatch):
        import boto3

        yield boto3.Session().resource("s3")


@pytest.fixture
def bucket(s3):
    return s3.create_bucket(Bucket=uuid.uuid4().hex)


def test_an_object_or_a_prefix_is_read(bucket, read, warnings):
    bucket.put_object(Key="set/", Body=b"")
    bucket.put_object(Key="set/README.md", Body=b"notes")
    bucket.put_object(Key="set/a é.jsonl.gz", Body=gzip.compress(b'{"text": "one"}'))
    bucket.put_object(Key="set/more/b.csv", Body=b"id;text\n1;two")
    bucket.put_object(Key="set/logo.png", Body=b"x")
    bucket.put_object(Key="set2/c.txt", Body=b"a neighbour")
    assert read(f"s3://{bucket.name}/set/more/b.csv") == ["two"]
    assert read(f"s3://{bucket.name}/set") == read(f"s3://{bucket.name}/set/") == ["one", "two"]
    assert warnings[0].endswith("the format is unknown: logo.png")


def test_the_digest_follows_content_without_a_download(bucket, monkeypatch):
    def digest(key):
        return find_data(f"s3://{bucket.name}/{key}", None, None).digest()

    monkeypatch.setattr("djl_neo.calibration.s3.S3Data._download", lambda *_: pytest.fail("downloaded"))
    for key, body in {"a/x.txt": b"one", "b/y.txt": b"one", "c/x.txt": b"onE"}.items():
        bucket.put_object(Key=key, Body=body)
    assert digest("a/x.txt") == digest("b/") != digest("c/x.txt")


def test_an_object_that_changes_after_its_digest_is_not_used(bucket):
    bucket.put_object(Key="a.txt", Body=b"one")
    data = find_data(f"s3://{bucket.name}/a.txt", None, None)
    data.digest()
    bucket.put_object(Key="a.txt", Body=b"two")
    with pytest.raises(NeoError, match="changed during the build"):
        list(data.rows())


def test_faults_name_the_option_and_the_object(bucket, refusal, monkeypatch):
    bucket.put_object(Key="bad/a.jsonl", Body=b'"one"\n{SECRET')
    assert f"s3://{bucket.name}/bad/a.jsonl, line 2" in refusal(f"s3://{bucket.name}/bad/")
    assert "no such object" in refusal(f"s3://{bucket.name}/absent.jsonl")
    assert "NoSuchBucket" in refusal("s3://absent/a.jsonl")
    assert "not a valid bucket name" in refusal("s3://a b/a.jsonl")
    monkeypatch.setattr("botocore.credentials.CredentialResolver.load_credentials", lambda _: None)
    assert "no AWS credentials" in refusal(f"s3://{bucket.name}/bad/")


def test_images_under_the_prefix_are_read_and_keyed_and_no_others(bucket, read, warnings):
    def key(**options):
        return find_data(f"s3://{bucket.name}/set", None, None, **options).key()

    rows = b'{"image": "one.png", "question": "Why?"}\n{"image": "../../other.png", "question": "Why?"}'
    for name, body in {"set/more/rows.jsonl": rows, "set/more/one.png": picture(), "other.png": picture(1)}.items():
        bucket.put_object(Key=name, Body=body)
    shown, bare = read(f"s3://{bucket.name}/set", images=True)
    assert [image.read() for image in shown.images] == [picture()] and bare == "Why?"
    assert len(warnings) == 1 and "images outside the dataset's folder" in warnings[0]
    before = key(images=True), key()
    bucket.put_object(Key="set/more/one.png", Body=picture(2))
    assert key(images=True) != before[0] and key() == before[1]
