import functools
import os
import uuid
from datetime import timedelta

import botocore.session
import pytest

from ppx_hooks.storage.remote import client as remote_client
from tests.storage import servers

# Each session of botocore would read its description of S3 again, which takes 0.1 s.
ONE_LOADER = functools.cache(botocore.session.create_loader)
SHORT_PAUSES = {"init_backoff": timedelta(seconds=0.002), "max_backoff": timedelta(seconds=0.01)}


@pytest.fixture(scope="session")
def server_port():
    with servers.s3_server() as port:
        yield port


@pytest.fixture(scope="session")
def session_proxy(server_port):
    with servers.Proxy(server_port) as proxy:
        yield proxy, servers.s3_client(server_port)


class Bucket:
    """A new bucket behind the proxy. Its methods go straight to the server."""

    def __init__(self, proxy, client):
        self.proxy, self.client, self.name = proxy, client, f"b{uuid.uuid4().hex[:12]}"
        self.url, self.run = f"s3://{self.name}", f"s3://{self.name}/run"
        client.create_bucket(Bucket=self.name)

    def sizes(self, prefix="run/"):
        found = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return {item["Key"].removeprefix(prefix): item["Size"] for item in found}

    def names(self, prefix="run/"):
        return set(self.sizes(prefix))

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def uploads(self):
        found = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return [upload["Key"] for upload in found]

    def download(self, folder, prefix="run/"):
        for key in self.names(prefix):
            os.makedirs(os.path.dirname(f"{folder}/{key}"), exist_ok=True)
            with open(f"{folder}/{key}", "wb") as file:
                file.write(self.read(prefix + key))


@pytest.fixture
def s3(session_proxy, monkeypatch):
    proxy, client = session_proxy
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name, value in servers.environment(proxy.port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(botocore.session, "create_loader", ONE_LOADER)
    monkeypatch.setattr(remote_client, "_BACKOFF", SHORT_PAUSES)
    proxy.requests.clear()
    yield Bucket(proxy, client)
    proxy.fault = lambda request: None


@pytest.fixture(params=["local", "s3"])
def root(request):
    """The name of an empty folder, in each kind of storage."""
    return "run" if request.param == "local" else request.getfixturevalue("s3").run
