"""The same as ``mmplda train``."""

import sys

from mmplda.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
