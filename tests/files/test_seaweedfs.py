"""The whole way on a real S3 server, which unlike moto checks signatures. It needs `weed` on the PATH."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from servers import free_ports, run_server, stay_on_this_machine

import h5pack
from h5pack.errors import StoreError

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed")

X = np.random.default_rng(0).random((4000, 500), np.float32)


@pytest.fixture
def s3(monkeypatch, tmp_path):
    s3fs = pytest.importorskip("s3fs")
    stay_on_this_machine(monkeypatch)
    keys = {"accessKey": "dummy-key", "secretKey": "dummy-secret"}
    user = {"name": "trainer", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    Path("users.json").write_text(json.dumps({"identities": [user]}))
    Path("volumes").mkdir()
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    flags = dict(zip(names, free_ports(len(names)), strict=True)) | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "dir": tmp_path / "volumes",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.localSocket": "s3.sock",
        "s3.config": "users.json",
        "s3.port.iceberg": 0,
    }
    command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
    with run_server(command, flags["s3.port"]) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        system = s3fs.S3FileSystem(endpoint_url=url, use_listings_cache=False)
        system.mkdir("bucket")
        yield system
    for name in names:  # it has no flag for the place of these
        Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{flags[name]}.sock").unlink(missing_ok=True)


def test_converting_merging_and_training(s3, cli):
    for number, rows in enumerate(np.split(np.arange(len(X)), 4)):
        np.savez("shard.npz", x=X[rows], y=rows)
        s3.put_file("shard.npz", f"bucket/in/shard {number}.npz")
    for number in range(2):
        cli("convert", "s3://bucket/in/", "-o", f"s3://bucket/parts/{number}.h5", "--part", f"{number}/2")
    url = "s3://bucket/train.h5"
    cli("merge", "s3://bucket/parts/*.h5", "-o", url)

    for source, cache, shuffle in ((url, True, True), ("s3://bucket/parts/*.h5", False, "blocks")):
        with h5pack.open(source, cache=cache) as store:
            batches = list(store.batches(128, shuffle=shuffle, epoch=0))
        assert sorted(np.concatenate([batch["y"] for batch in batches])) == list(range(len(X)))
        assert all(np.array_equal(batch["x"], X[batch["y"]]) for batch in batches)

    assert json.loads(cli("info", url, "--json").stdout)["rows"] == len(X)
    assert "equal to its sources" in cli("verify", url, "--sources").stdout
    with pytest.raises(StoreError, match=r"^s3://bucket/train\.h5: access is denied"):
        h5pack.open("s3://dummy-key:mistyped@bucket/train.h5")
    with h5pack.open(url, cache=False) as store:
        h5pack.convert("s3://bucket/in/shard 0.npz", url, overwrite=True)
        with pytest.raises(StoreError, match="has been replaced"):
            store[2000]
