"""File download with mirror fallback and MD5 verification."""

import hashlib
import http.client
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from paddle_vit.errors import UserError
from paddle_vit.fileio import atomic_write

TIMEOUT_SECONDS = 20.0
MAX_BYTES = 1 << 30
MIN_BYTES_PER_SECOND = 5000  # CIFAR would take nine hours at this rate


class DownloadError(UserError):
    """No mirror delivered the file."""


def matches_md5(path: Path, md5: str) -> bool:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == md5


def _download_url(url: str, target: Path, md5: str) -> None:
    digest, size = hashlib.md5(usedforsecurity=False), 0
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        atomic_write(target) as file,
        tqdm(
            desc=target.name, total=response.length, unit="B", unit_scale=True, disable=None
        ) as bar,
    ):
        window_start, window_start_size = time.monotonic(), 0
        while chunk := response.read1(1 << 16):  # returns the available bytes without waiting
            if (size := size + len(chunk)) > MAX_BYTES:
                raise OSError("the response exceeds 1 GiB")
            if (seconds := time.monotonic() - window_start) > TIMEOUT_SECONDS:
                if (rate := (size - window_start_size) / seconds) < MIN_BYTES_PER_SECOND:
                    raise OSError(f"the transfer is too slow: {rate:.0f} bytes per second")
                window_start, window_start_size = time.monotonic(), size
            file.write(chunk)
            digest.update(chunk)
            bar.update(len(chunk))
        if digest.hexdigest() != md5:
            raise OSError(f"the response has MD5 {digest.hexdigest()}, expected {md5}")


def download_file(target: Path, md5: str, mirrors: Sequence[str]) -> None:
    """Download `target.name` from the first of `mirrors` whose response matches `md5`."""
    failures = []
    for mirror in mirrors:
        try:
            return _download_url(mirror + target.name, target, md5)
        except (OSError, http.client.HTTPException) as error:
            failures.append(f"{mirror}: {error}")
    raise DownloadError(
        f"could not download {target.name} ({'; '.join(failures)}). If you have a copy, "
        "pass it as --data PATH or set PADDLE_VIT_DATA to its directory"
    )
