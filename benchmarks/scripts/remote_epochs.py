"""Train from the loopback server with one reader, and print what each epoch took as a line of JSON.

The first value of each row is its number, by which the epochs are checked. Imports are not timed; making a
client is. Each reader gives a function from an epoch's number to its batches.
"""

import argparse
import http.client
import importlib
import json
import os
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

import h5pack

BATCH_ROWS = 256
CONNECTIONS = 16
MIB = 1 << 20


def read_h5pack(options):
    store = h5pack.open(options.url, cache=options.folder or False)
    shuffle = "blocks" if options.blocks else True
    share = {"rank": options.rank, "world_size": options.ranks}
    return lambda epoch: (b["x"] for b in store.batches(BATCH_ROWS, shuffle=shuffle, epoch=epoch, **share))


def read_first_rows(options):
    return lambda epoch: [h5pack.open(options.url, cache=options.folder)["x"][:5]]


def read_download(options):
    """Download the store, with boto3 from S3 and with bare connections from the web, and read the copy."""
    path = os.path.join(options.folder, "copy.h5")
    if options.url.startswith("s3://"):
        import boto3
        from boto3.s3.transfer import TransferConfig
        from botocore.config import Config

        client = boto3.client("s3", config=Config(max_pool_connections=CONNECTIONS))
        settings = TransferConfig(max_concurrency=CONNECTIONS, multipart_chunksize=32 * MIB, io_chunksize=MIB)
        client.download_file(*options.url.removeprefix("s3://").split("/", 1), path, Config=settings)
    else:
        download(options.server, options.url.partition(options.server)[2], path)
    options.url = path
    return read_h5pack(options)


def download(server, target, path):
    def fetch(span):
        buffer = memoryview(bytearray(MIB))
        with closing(http.client.HTTPConnection(server)) as connection:
            connection.request("GET", target, headers={"Range": f"bytes={span.start}-{span.stop - 1}"})
            answer, address = connection.getresponse(), span.start
            while received := answer.readinto(buffer):
                address += os.pwrite(file.fileno(), buffer[:received], address)

    with closing(http.client.HTTPConnection(server)) as connection:
        connection.request("HEAD", target)
        whole = range(int(connection.getresponse().headers["Content-Length"]))
    step = -(-len(whole) // CONNECTIONS)
    with open(path, "wb") as file, ThreadPoolExecutor(CONNECTIONS) as threads:
        list(threads.map(fetch, [whole[start : start + step] for start in whole[::step]]))


def read_litdata(options):
    import litdata

    # Its quickest client takes only HTTPS, and it has no setting for that.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    dataset = litdata.StreamingDataset(
        options.url,
        cache_dir=options.folder,
        item_loader=litdata.TokensLoader(options.width),
        shuffle=True,
        max_cache_size="100GB",
        max_pre_download=CONNECTIONS,
    )
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH_ROWS, num_workers=options.workers)
    return lambda epoch: (batch.numpy() for batch in loader)


def read_lance(options):
    """Batches of neighbouring rows in random order, which is how Lance's own sampler shuffles."""
    import lance

    table = lance.dataset(options.url, storage_options={"allow_http": "true"})
    rows = np.arange(table.count_rows())

    def take(start):
        column = table.take(rows[start : start + BATCH_ROWS]).column(0).combine_chunks()
        return column.flatten().to_numpy().reshape(len(column), -1)

    def batches(epoch):
        ahead = deque()
        with ThreadPoolExecutor(2 * CONNECTIONS) as threads:
            for start in np.random.default_rng(epoch).permutation(rows[::BATCH_ROWS]):
                ahead.append(threads.submit(take, start))
                if len(ahead) > 4 * CONNECTIONS:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    return batches


# Each reader, and what it imports.
READERS = {
    "h5pack": (read_h5pack, ["s3fs", "fsspec.implementations.http"]),
    "first-rows": (read_first_rows, []),
    "download": (read_download, ["boto3.s3.transfer"]),
    "litdata": (read_litdata, ["litdata", "obstore"]),
    "lance": (read_lance, ["lance"]),
}


def stay_on_loopback(server):
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_", "LIGHTNING_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{server}",
        AWS_ACCESS_KEY_ID="made-up",
        AWS_SECRET_ACCESS_KEY="made-up",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_REGION="us-east-1",
        AWS_ALLOW_HTTP="true",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        LITDATA_DISABLE_VERSION_CHECK="1",
        LITDATA_ASYNC_DOWNLOAD_CONCURRENCY=str(CONNECTIONS),
    )


def take_counts(server):
    with closing(http.client.HTTPConnection(server)) as connection:
        connection.request("GET", "/counts")
        return json.load(connection.getresponse())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("server", help="127.0.0.1:PORT")
    parser.add_argument("url")
    parser.add_argument("--folder", help="for the cache or the copy")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--step", type=float, default=0, help="seconds that a batch keeps a GPU busy")
    parser.add_argument("--blocks", action="store_true")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--width", type=int, help="values in a row, for LitData")
    parser.add_argument("--workers", type=int, default=0, help="processes, for LitData")
    options = parser.parse_args()
    stay_on_loopback(options.server)
    reader, modules = READERS[options.reader]
    for module in ("h5pack.reading.opening", *modules):
        importlib.import_module(module)

    began, cpu = time.perf_counter(), time.process_time()
    batches = reader(options)
    opening_seconds = time.perf_counter() - began
    for epoch in range(options.epochs):
        numbers = []
        for batch in batches(epoch):
            numbers.append(batch[:, 0].copy())
            if options.step:
                time.sleep(options.step)
        times = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - cpu}
        facts = {"opening_seconds": opening_seconds, "rows": len(np.unique(np.concatenate(numbers)))}
        os.write(1, (json.dumps(times | facts | take_counts(options.server)) + "\n").encode())
        began, cpu = time.perf_counter(), time.process_time()


if __name__ == "__main__":
    main()
