"""The command-line entry point. Paddle is imported only when a command needs it."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from paddle_vit.cli.options import build_parser
from paddle_vit.errors import UserError, report_missing_paddle


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`) and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit the encoding
    warnings.filterwarnings("ignore", "No ccache found")
    warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # MAX_PIXELS applies
    try:
        from paddle_vit.cli import commands

        with report_missing_paddle():
            if arguments.command == "train" and arguments.ranks > 1:
                from paddle_vit.runtime import distributed

                if distributed.get_world_size() == 1:
                    return distributed.spawn_ranks(main, arguments.ranks, argv)
            return getattr(commands, f"run_{arguments.command}")(arguments) or 0
    except BrokenPipeError:  # as in `paddle-vit predict photos | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
