"""Fixtures that give a test an empty folder at a URL."""

import asyncio
import gc
import os
import secrets
from contextlib import suppress

import fsspec
import pytest


@pytest.fixture
def memory_url():
    """A folder in fsspec's memory, which only this process sees."""
    url = f"memory://{secrets.token_hex(4)}"
    yield url
    with suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(scope="module")
def s3_server():
    """Run moto on the loopback interface, and point this process and its children at it alone."""
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("AWS_", "FSSPEC_S3")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        settings = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setitem(fsspec.config.conf, "s3", {})  # A developer's own could name another server.
        S3FileSystem.clear_instance_cache()
        try:
            yield endpoint
        finally:
            # An older s3fs would leave the closing of its client to this thread's idle loop.
            asyncio.set_event_loop(None)
            S3FileSystem.clear_instance_cache()
            gc.collect()
            server.stop()


@pytest.fixture
def s3_url(s3_server):
    """A folder in a new bucket of that server."""
    bucket = f"bucket-{secrets.token_hex(4)}"
    fsspec.filesystem("s3").mkdir(bucket)
    return f"s3://{bucket}/run"
