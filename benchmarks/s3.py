"""A bucket on 127.0.0.1 for the benchmarks of object storage."""

import contextlib
import os
import sys
import uuid
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from tests.storage import servers


@contextlib.contextmanager
def bucket_on(port=None):
    """Give the server's port, a client and a new bucket, and point the environment at them.

    Without a `port`, it starts moto's server. Another must take the keys in `servers`.
    """
    with servers.s3_server() if port is None else contextlib.nullcontext(port) as port:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ |= servers.environment(port)
        del os.environ["AWS_SESSION_TOKEN"]  # Real servers check it.
        client, bucket = servers.s3_client(port), f"b{uuid.uuid4().hex[:12]}"
        client.create_bucket(Bucket=bucket)
        yield port, client, bucket
