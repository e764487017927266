"""`python -m paddle_vit` is `paddle-vit`."""

import sys

from paddle_vit.cli import main

if __name__ == "__main__":
    sys.exit(main())
