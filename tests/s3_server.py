"""moto's S3 server on loopback, for the tests of the shared cache."""

from contextlib import contextmanager

BUCKET = "fleet"


def point_boto3_at(monkeypatch, endpoint):
    """Keeps the developer's own profile and credentials out of the test, and out of the processes that it starts."""
    for name in (
        "AWS_PROFILE",
        "AWS_DEFAULT_PROFILE",
        "AWS_REGION",
        "AWS_SESSION_TOKEN",
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
    ):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)


@contextmanager
def running_s3(monkeypatch):
    """Yields a client of a server that holds one empty bucket."""
    import boto3
    from moto.s3.models import s3_backends
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        point_boto3_at(monkeypatch, f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket=BUCKET)
        yield client
    finally:
        server.stop()
        s3_backends.reset()  # moto keeps its objects in this process, not in the server


def object_keys(client, prefix=""):
    return [item["Key"] for item in client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])]
