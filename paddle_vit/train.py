"""`python -m paddle_vit.train` is `paddle-vit train`."""

import sys

from paddle_vit.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
