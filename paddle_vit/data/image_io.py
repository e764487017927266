"""Image decoding and preprocessing, shared by training, prediction and export.

`read_image` converts a file, PIL image or array to 8-bit sRGB pixels of a model's input size. It
handles EXIF orientation, transparency, color profiles and high-bit-depth images. Per-pixel
conversions run on strips of rows, so their temporary arrays stay small for any image size.
"""

import contextlib
import dataclasses
import functools
import io
import os
import stat
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from paddle_vit.data.scanning import get_image_formats
from paddle_vit.errors import ImageError, UserError
from paddle_vit.fileio import PathLike
from paddle_vit.threads import release_memory

type ValueRange = tuple[float, float]  # the black level and the white level
type ImageLike = PathLike | Image.Image | np.ndarray

_MIN_CONTRAST = 32  # an image with a smaller range of gray levels appears blank
_PHOTOMETRIC_TAG, _WHITE_IS_ZERO = 262, 0
_VALUE_RANGE_QUANTILES = 0.001, 0.999

RESIZE_RULES = "crop", "squash", "pad"
RESAMPLE_FILTERS = tuple(member.name.lower() for member in Image.Resampling)
MAX_PIXELS = 175_000_000  # just below Pillow's decompression bomb limit
MIN_DECODE_SIZE = 256  # pixels per side; a large JPEG is decoded at a reduced scale down to this
_STRIP_PIXELS = 1 << 18
_LARGE_IMAGE_PIXELS = 32_000_000  # larger images are processed one at a time
_ORIENTATION_TAG = 274
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_DECODE_LOCK = threading.RLock()  # held for a large image, and while Pillow's text limit is raised
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_DECODE_LOCK.acquire,
        after_in_parent=_DECODE_LOCK.release,
        after_in_child=_DECODE_LOCK.release,
    )


def iterate_strips(image: Image.Image) -> Iterator[Image.Image]:
    """Yield `image` from top to bottom, in strips of whole rows."""
    row_count = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, row_count):
        yield image.crop((0, top, image.width, min(top + row_count, image.height)))


def _map_strips(
    convert: Callable[[Image.Image], Image.Image], image: Image.Image, mode: str
) -> Image.Image:
    """Return `convert(image)`, for a per-pixel function whose result has `mode`."""
    output, top = Image.new(mode, image.size), 0
    for strip in iterate_strips(image):
        output.paste(convert(strip), (0, top))
        top += strip.height
    return output


def flatten_image(image: Image.Image) -> Image.Image:
    """Return an opaque image in mode L, RGB or CMYK, or in mode F for a high bit depth."""
    if image.mode[0] in "IF":
        return _convert_to_float(image)
    if image.has_transparency_data:
        return _composite_on_background(image)
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _convert_to_float(image: Image.Image) -> Image.Image:
    is_inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO

    def convert_strip(strip: Image.Image) -> Image.Image:
        values = np.array(strip, np.float32)
        if is_inverted:  # Pillow inverts only up to 8 bits
            values = (1 if image.mode == "F" else 65535) - values
        if "transparency" in image.info:
            values[values == image.info["transparency"]] = np.inf
        return Image.fromarray(values)

    return _map_strips(convert_strip, image, "F")


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite onto white, or onto black if the content is invisible on white."""

    def composite(color: str) -> Image.Image:
        def composite_strip(strip: Image.Image) -> Image.Image:
            background = Image.new("RGBA", strip.size, color)
            return Image.alpha_composite(background, strip.convert("RGBA")).convert("RGB")

        return _map_strips(composite_strip, image, "RGB")

    def measure_contrast(candidate: Image.Image) -> int:
        return int(np.ptp(candidate.getextrema(), axis=1).max())

    on_white = composite("white")
    if (white_contrast := measure_contrast(on_white)) >= _MIN_CONTRAST:
        return on_white
    del on_white  # only one composite is in memory at a time
    return composite("black" if measure_contrast(composite("black")) > white_contrast else "white")


@functools.lru_cache(maxsize=16)
def _create_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is invalid or equivalent to sRGB."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    test_image = Image.frombytes(mode, (16, 16), np.random.default_rng(0).bytes(1024))
    difference = np.asarray(transform.apply(test_image), int) - np.asarray(
        test_image.convert("RGB")
    )
    return transform if np.abs(difference).max() > 2 else None


def convert_to_srgb(image: Image.Image, profile: object) -> Image.Image:
    """Apply the ICC `profile`, if there is one, to a flattened image."""
    if image.mode == "F":
        return image
    if isinstance(profile, bytes) and (transform := _create_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


def _iterate_finite_values(image: Image.Image) -> Iterator[np.ndarray]:
    for values in map(np.asarray, iterate_strips(image)):
        yield values[np.isfinite(values)]


def measure_value_range(image: Image.Image) -> ValueRange:
    """Return the 0.1% and 99.9% quantiles of a float image, which exclude dead and hot pixels."""
    # Both quantiles are among the `tail_size` lowest and highest values, so only those are kept.
    tail_size = int(_VALUE_RANGE_QUANTILES[0] * image.width * image.height) + 2
    tails, count = np.empty(0, np.float32), 0
    for values in _iterate_finite_values(image):
        tails = np.sort(np.concatenate([tails, values]))
        tails = np.delete(tails, slice(tail_size, -tail_size))
        count += values.size
    if not count:
        raise ImageError("it has no finite pixel value")
    low_rank, high_rank = (round(q * (count - 1)) for q in _VALUE_RANGE_QUANTILES)
    return float(tails[low_rank]), float(tails[high_rank - count])


def merge_value_ranges(value_ranges: list[ValueRange]) -> ValueRange | None:
    """Return one range for a dataset, so that brightness is comparable between its images."""
    if not value_ranges:
        return None
    low, high = min(low for low, _ in value_ranges), max(high for _, high in value_ranges)
    for white in (1.0, 255.0, 4095.0, 65535.0):  # snap to a standard range that is half used
        if low >= 0 and high <= white < 2 * (high - low):
            return 0.0, white
    return low, high if high > low else low + 1


def _infer_value_range(image: Image.Image) -> ValueRange:
    """Return the value range of one high-bit-depth image, if it is unambiguous."""

    def check_values(predicate: Callable[[np.ndarray], np.ndarray]) -> bool:
        return all(predicate(values).all() for values in _iterate_finite_values(image))

    low, high = measure_value_range(image)
    if check_values(lambda values: (values >= 0) & (values <= 65535)):
        is_wide_range = high >= 1 << 14 and high - low >= 1 << 12
        if is_wide_range or check_values(lambda values: values % 257 == 0):
            return 0, 65535
        if 1 < high <= 255 and check_values(lambda values: values % 1 == 0):
            return 0, 255
    raise ImageError(
        f"it has more than 8 bits per channel, with values from {low:g} to {high:g}, and the "
        "model has no value_range that defines the black and white levels; save it with 8 bits "
        "per channel, or train on such images"
    )


def _convert_to_uint8(image: Image.Image, value_range: ValueRange | None) -> Image.Image:
    black, white = value_range or _infer_value_range(image)

    def convert_strip(strip: Image.Image) -> Image.Image:
        levels = (np.asarray(strip, np.float64) - black) * (255 / (white - black))
        return Image.fromarray(np.nan_to_num(levels.clip(0, 255)).round().astype(np.uint8))

    return _map_strips(convert_strip, image, "L")


@dataclasses.dataclass(frozen=True)
class ImageRule:
    """The preprocessing that converts an image to a model's input pixels.

    Args:
        size: The output side length in pixels. None keeps the image's size.
        channels: 1 for grayscale or 3 for RGB.
        resize: "crop" takes the central square, "squash" changes the aspect ratio, and "pad"
            adds black borders.
        value_range: The black and white levels of images with more than 8 bits per channel.
        resample: The lower-case name of a Pillow resampling filter, such as "bilinear".
        crop_fraction: The central fraction of each side that "crop" and "squash" keep; timm's
            `crop_pct`. An image that already has the target size is not cropped.

    Raises:
        UserError: If `resize` or `resample` is unknown, or `crop_fraction` is not in (0, 1].
    """

    size: int | None = None
    channels: int = 3
    resize: str = "crop"
    value_range: tuple[float, float] | None = None
    resample: str = "bicubic"
    crop_fraction: float = 1.0

    def __post_init__(self) -> None:
        for name, choices in (("resize", RESIZE_RULES), ("resample", RESAMPLE_FILTERS)):
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        if not 0 < self.crop_fraction <= 1:
            raise UserError(f"crop_fraction must be in (0, 1], got {self.crop_fraction!r}")
        if self.value_range is not None:  # JSON stores it as a list
            object.__setattr__(self, "value_range", tuple(self.value_range))


class DecodedImage(NamedTuple):
    raw: Image.Image  # opaque, with no orientation or color profile applied
    corrected: Image.Image  # upright and in sRGB: mode L or RGB, or F for a high bit depth
    size: tuple[int, int]  # width and height of `corrected` at full scale


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8:
        raise ImageError(f"an image array must be uint8 with values 0 to 255, got {array.dtype}")
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise ImageError(
            f"an image array must be [height, width, channels], got {list(array.shape)}; "
            "transpose a channel-first array"
        )
    return Image.fromarray(array)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    try:
        return _EXIF_TRANSPOSES.get(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # invalid EXIF data is ignored
        return None


@contextlib.contextmanager
def _limit_memory() -> Iterator[None]:
    """Exclude other large images, and afterwards return the freed memory to the system."""
    with _DECODE_LOCK:
        try:
            yield
        finally:
            release_memory()


def _decode_pil_image(
    image: Image.Image, min_size: int | None, contexts: contextlib.ExitStack
) -> DecodedImage:
    width, height = image.size
    if not 0 < width * height <= MAX_PIXELS:
        raise ImageError(f"its size is {width} x {height}; expected 1 to {MAX_PIXELS:,} pixels")
    if min_size and min(width, height) >= 2 * min_size:
        image.draft(None, (min_size, min_size))
    if image.width * image.height > _LARGE_IMAGE_PIXELS:
        contexts.enter_context(_limit_memory())
    raw_mode = str(getattr(image, "tile", ""))  # available only before `load`
    image.load()  # transposes a TIFF and removes its orientation tag
    raw = flatten_image(image)
    if "RGB;16" in raw_mode and np.max(raw.getextrema()) < 16:
        raise ImageError(
            "its 16-bit channels use 12 bits or fewer; save it with 8 bits per channel"
        )
    profile, transpose = image.info.get("icc_profile"), _get_exif_transpose(image)
    del image  # frees a file's unflattened pixels before further copies are made
    corrected = convert_to_srgb(raw, profile)
    if transpose is not None:
        corrected = corrected.transpose(transpose)
    if (corrected.width > corrected.height) != (width > height):
        width, height = height, width
    return DecodedImage(raw, corrected, (width, height))


def _read_file[Result](path: PathLike, read: Callable[[BinaryIO], Result]) -> Result:
    """Return `read(file)`, which may open PNGs with metadata above Pillow's limit of 1 MB."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise ImageError("the directory contains no images")
    if not stat.S_ISREG(mode):  # opening a pipe would block
        raise ImageError("it is a pipe or a device, not a file")
    with open(path, "rb") as file:  # given a path, Pillow memory-maps and misrotates gray TIFFs
        try:
            return read(file)
        except ValueError as error:
            if "MAX_TEXT_CHUNK" not in str(error):
                raise
        # Photo editors write such chunks. Pillow's limit is a global, so it is raised only for
        # this retry. The limit on their total still applies.
        with _DECODE_LOCK:
            previous_limit = PngImagePlugin.MAX_TEXT_CHUNK
            PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
            try:
                return read(file)
            finally:
                PngImagePlugin.MAX_TEXT_CHUNK = previous_limit


def _open_image(file: BinaryIO) -> Image.Image:
    return Image.open(file, formats=get_image_formats())


def count_frames(path: PathLike) -> int:
    """Return the number of frames or pages in an image file, or 1 if they cannot be counted."""

    def read_frame_count(file: BinaryIO) -> int:
        image = _open_image(file)
        # A camera's JPEG (MPO) embeds previews and depth maps of its one photo.
        return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)

    try:
        return _read_file(path, read_frame_count)
    except Exception:  # decoding reports a corrupt first frame, and ignores the later ones
        return 1


def _create_read_error(source: ImageLike, error: Exception) -> ImageError:
    traceback.clear_frames(error.__traceback__)  # their local variables hold decoded pixels
    cause = getattr(error, "strerror", None) or str(error)
    if isinstance(error, Image.DecompressionBombError):
        cause = f"it has more than {MAX_PIXELS:,} pixels"
    if not isinstance(source, str | os.PathLike):
        return ImageError(f"cannot read the image: {cause}")
    if isinstance(error, UnidentifiedImageError):
        with Path(source).open("rb") as file:
            header = file.read(12)
        cause = "it is not an image in a supported format" if header else "the file is empty"
        if header[4:8] == b"ftyp" and header[8:11] in (b"hei", b"hev", b"mif", b"msf"):
            cause = "HEIC is not supported; convert it to JPEG or PNG"
    return ImageError(f"cannot read {os.fspath(source)}: {cause}")


def _decode_source(
    source: ImageLike, min_size: int | None, contexts: contextlib.ExitStack
) -> DecodedImage:
    if isinstance(source, np.ndarray):
        source = _convert_array(source)
    if not isinstance(source, Image.Image | str | os.PathLike):
        raise ImageError(f"expected a path, a PIL image or a uint8 array, got {type(source)}")
    try:
        if isinstance(source, Image.Image):
            return _decode_pil_image(source, None, contexts)
        return _read_file(
            source, lambda file: _decode_pil_image(_open_image(file), min_size, contexts)
        )
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt files
        raise _create_read_error(source, error) from None


def process_image[Result](
    source: ImageLike, min_size: int | None, process: Callable[[DecodedImage], Result]
) -> Result:
    """Return `process` of the decoded `source`, and free the decoded pixels.

    A JPEG file may be downscaled to no less than `min_size` pixels per side. Of a file with several
    frames, the first is decoded.
    """
    with contextlib.ExitStack() as contexts:
        decoded = _decode_source(source, min_size, contexts)
        try:
            return process(decoded)
        except ImageError as error:
            raise _create_read_error(source, error) from None
        finally:
            del decoded  # before `contexts` releases the memory


def decode_image(source: ImageLike, min_size: int | None = None) -> DecodedImage:
    """Decode `source` as `process_image` does, for a caller that keeps the full-size pixels."""
    return process_image(source, min_size, lambda decoded: decoded)


def _get_crop_box(
    image_size: tuple[int, int], size: int, rule: ImageRule
) -> tuple[float, float, float, float]:
    """Return the source region of a resize to size / crop_fraction and a center crop to `size`.

    The rounding is timm's and torchvision's, so that their pretrained models get the same pixels.
    """
    short_side, edges = int(size / rule.crop_fraction), []
    for length in image_size:
        resized = short_side * length // min(image_size) if rule.resize == "crop" else short_side
        offset = round((resized - size) / 2)
        edges.append((offset * length / resized, (offset + size) * length / resized))
    (left, right), (top, bottom) = edges
    return left, top, right, bottom


def _resize_image(image: Image.Image, size: int, rule: ImageRule) -> Image.Image:
    method, resample = rule.resize, Image.Resampling[rule.resample.upper()]
    if rule.crop_fraction < 1 and method != "pad":
        return image.resize((size, size), resample, _get_crop_box(image.size, size, rule))
    if method == "crop":
        return ImageOps.fit(image, (size, size), resample)
    if method == "squash":
        return image.resize((size, size), resample)
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    square = Image.new(image.mode, (size, size))
    square.paste(
        image.resize((width, height), resample), ((size - width) // 2, (size - height) // 2)
    )
    return square


def preprocess_image(image: Image.Image, rule: ImageRule) -> np.ndarray:
    """Convert a decoded image to uint8 [size, size, channels]."""
    if image.mode == "F":
        image = _convert_to_uint8(image, rule.value_range)
    if rule.size is not None and image.size != (rule.size, rule.size):
        image = _resize_image(image, rule.size, rule)
    mode = "L" if rule.channels == 1 else "RGB"
    pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    return pixels.reshape(image.height, image.width, rule.channels)


def read_image(source: ImageLike, rule: ImageRule) -> np.ndarray:
    """Decode an image, make it upright, opaque and sRGB, and resize it with antialiasing.

    Args:
        source: A file path, a PIL image, or a uint8 array [H, W] or [H, W, C]. A file's first
            frame is read, and a PIL image's current frame.
        rule: The preprocessing to apply.

    Returns:
        uint8 [size, size, channels], or [H, W, channels] if `rule.size` is None.

    Raises:
        UserError: If `source` cannot be read as an image.
    """
    min_size = rule.size and max(MIN_DECODE_SIZE, 2 * rule.size)
    return process_image(source, min_size, lambda image: preprocess_image(image.corrected, rule))


def normalize_images(
    images: np.ndarray, mean: tuple[float, ...], std: tuple[float, ...]
) -> np.ndarray:
    """Convert pixels [N, H, W, C] in 0 to 255 to standardized float32 [N, C, H, W]."""
    output = images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    output -= np.asarray(mean, np.float32)[:, None, None] * 255
    output /= np.asarray(std, np.float32)[:, None, None] * 255
    return output
