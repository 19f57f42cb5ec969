"""Against an S3 server on loopback."""

import os

import pytest

import embedshard as es
from tests.checkpoints.training import IDS, everything, train
from tests.contents import state

s3fs = pytest.importorskip("s3fs")
moto_backends = pytest.importorskip("moto.backends")
moto_server = pytest.importorskip("moto.server")


@pytest.fixture
def s3(monkeypatch):
    """Its file system. This process, and the shards that it starts, can reach no other."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield s3fs.S3FileSystem(endpoint_url=os.environ["AWS_ENDPOINT_URL"], use_listings_cache=False)
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()
    moto_backends.get_backend("s3").reset()  # its buckets belong to the process


def test_checkpoints_are_saved_read_restored_and_deleted_in_a_bucket(s3, start):
    with start(2, checkpoint_dir="s3://bucket/run/") as server, es.connect(server.address) as client:
        users = client.create_table("users", 8, optimizer=es.Adagrad(lr=0.1))
        train(client, range(3))
        with pytest.raises(es.StorageError, match=r"cannot write s3://bucket/run/a/.*bucket does not exist"):
            client.checkpoint("a")
        s3.mkdir("bucket")
        assert client.checkpoints() == []
        client.checkpoint("a")
        with pytest.raises(es.Conflict):
            client.checkpoint("a")
        train(client, [3])
        users.delete(IDS[:20])
        assert client.checkpoint("ab", incremental=True, extra=b"dense").base == "a"
        saved = everything(client)

        checkpoint = es.open_checkpoint("s3://bucket/run/ab")
        assert (checkpoint.extra, state(checkpoint.table("users"))) == (b"dense", state(users))
        assert (checkpoint.table("users").lookup(IDS) == users.lookup(IDS)).all()
        train(client, [4])
        assert (client.restore("ab"), everything(client)) == (b"dense", saved)

        s3.rm_file(lost := s3.glob("bucket/run/a/*/*.safetensors")[0])
        with pytest.raises(es.StorageError, match=f"s3://{lost} is missing"):
            client.restore("ab")
        assert everything(client) == saved

        for _ in range(2):
            client.checkpoint("abc", overwrite=True)
        assert client.prune_checkpoints(1) == ["a", "ab"]
        assert len(s3.find("bucket")) == 3  # a manifest, and a file from each shard
        client.delete_checkpoint("abc")
        assert s3.find("bucket") == []
