"""Download a pretrained ViT from the Hugging Face Hub."""

import errno
import logging
from pathlib import Path

from paddle_vit.errors import UserError
from paddle_vit.models.pretrained_config import (
    PROCESSOR_FILES,
    get_layer_settings,
    is_transformers_config,
    read_config,
)
from paddle_vit.progress import logger

HUB_PREFIX = "hf:"
WEIGHTS_FILE = "model.safetensors"
_SOURCE_SYNTAX = "expected hf:OWNER/NAME or hf:OWNER/NAME@REVISION"


class _MissingFileError(UserError):
    """The server returned HTTP 404. A mirror may omit the hub's more specific error code."""


def download_model(source: str) -> Path:
    """Download `hf:OWNER/NAME[@REVISION]` into the hub cache; return the path of its weights."""
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    except ImportError:
        raise UserError(
            f"downloading {source} requires huggingface_hub: pip install -U huggingface_hub, "
            "or pass a local .safetensors file"
        ) from None
    for client in ("httpx", "httpx2"):  # Paddle's logging configuration would log every request
        logging.getLogger(client).setLevel(logging.WARNING)
    repository, separator, revision = source.removeprefix(HUB_PREFIX).partition("@")
    if separator and not revision:
        raise UserError(f"{source} has an empty revision; {_SOURCE_SYNTAX}")
    revision = revision or "main"

    def find_cached_file(file_name: str) -> object:
        """Return the file's path, a sentinel if the hub reported it as absent, or None."""
        try:
            return try_to_load_from_cache(repository, file_name, revision=revision)
        except (OSError, ValueError):  # download_file reports an invalid cache or name
            return None

    def download_file(file_name: str) -> Path:
        try:
            return Path(hf_hub_download(repository, file_name, revision=revision))
        except Exception as error:  # the exception types depend on the client's HTTP library
            cause = _get_cause(error)
            status = _get_http_status(cause)
            cached_path = find_cached_file(file_name)
            if status is None and isinstance(cached_path, str):  # such as after a proxy error
                return Path(cached_path)
            error_type = _MissingFileError if status == 404 else UserError
            raise error_type(
                f"could not download {file_name} of {source}: {_describe_error(cause)}"
            ) from None

    directory = download_file("config.json").parent
    config = read_config(directory)
    get_layer_settings(config, source)  # reject an unsupported model before the large download
    failure = None
    for file_name in PROCESSOR_FILES if is_transformers_config(config) else ():
        if find_cached_file(file_name) is None:
            try:
                download_file(file_name)
            except _MissingFileError:
                continue
            except UserError as error:
                if not (directory / WEIGHTS_FILE).exists():  # a cached model must load offline
                    raise
                failure = error
    if failure and not any((directory / file_name).exists() for file_name in PROCESSOR_FILES):
        logger.warning(f"using transformers' default preprocessing: {failure}")
    return download_file(WEIGHTS_FILE)


def _get_cause(error: BaseException) -> BaseException:
    """Unwrap the cache-miss error in which the client wraps most failed requests."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    return (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error


def _get_http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _describe_error(error: BaseException) -> str:
    """Return the cause of a failed download and its remedy, on one line."""
    from huggingface_hub import errors

    match error:
        case errors.OfflineModeIsEnabled():
            return "the file is not cached, and HF_HUB_OFFLINE is set"
        case errors.HFValidationError():
            return f"the repository name is invalid; {_SOURCE_SYNTAX}"
        case errors.GatedRepoError():
            return "the repository is gated; request access on its page, and set HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "the repository does not exist or is private; check its name, or set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return "the revision does not exist"
        case errors.RemoteEntryNotFoundError():
            return "the repository has no such file"
        case OSError(filename=str()):
            return f"{error}; set HF_HOME to a writable directory"
        case OSError(errno=errno.ENOSPC):
            return "the disk is full; free space, or set HF_HOME to another disk"
    if status := _get_http_status(error):
        cause = f"the server returned HTTP {status}"
    else:
        cause = f"{type(error).__name__}: {str(error).strip().partition('\n')[0].rstrip('.')}"
    return f"{cause}. If a firewall blocks huggingface.co, set HF_ENDPOINT to the URL of a mirror"
