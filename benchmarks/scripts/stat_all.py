"""List a folder and ask for each file's size and time: stat_all.py FOLDER."""

import os
import sys

if __name__ == "__main__":
    print(len([entry.stat() for entry in os.scandir(sys.argv[1])]))
