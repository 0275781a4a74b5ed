"""Fetch files from loopback one by one, on one connection, and parse nothing: fetch_each.py PORT NAME...

It prints the time taken after the imports.
"""

import sys
import time
from http.client import HTTPConnection


def main(port, *names):
    began = time.perf_counter()
    connection = HTTPConnection("127.0.0.1", int(port))
    for name in names:
        connection.request("GET", f"/{name}")
        response = connection.getresponse()
        assert response.status == 200 and response.read()
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
