"""Write an Arrow file's table from RAM with pyarrow, and print how long that took: arrow_peer.py IN OUT."""

import os
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq


def main():
    source, out = sys.argv[1:]
    with pa.OSFile(source) as file:
        table = pa.ipc.open_file(file).read_all().combine_chunks()
    began = time.perf_counter()
    with pa.OSFile(out, "wb") as file:
        if out.endswith(".parquet"):
            pq.write_table(table, file, use_dictionary=["shop", "n0", "n1", "n2", "n3"])  # twice as fast
        else:
            with pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
        os.fsync(file.fileno())
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()
