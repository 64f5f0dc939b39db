"""The same as ``mmplda test``."""

import sys

from mmplda.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
