import os
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import create_random_pixels, write_image_directory
from PIL import Image, ImageCms, PngImagePlugin

import paddle_vit as pv
from paddle_vit.data import image_io
from paddle_vit.data.image_io import RESIZE_RULES, ImageRule, read_image
from paddle_vit.models.spec import ModelSpec

PIXELS = create_random_pixels(1, size=24)[0][:, :18]


@pytest.mark.parametrize(("orientation", "rotations"), [(3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_exif_orientation(tmp_path, orientation, rotations, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(PIXELS, rotations)).save(tmp_path / f"a.{suffix}", exif=exif)
    np.testing.assert_array_equal(
        read_image(tmp_path / f"a.{suffix}", ImageRule(8)), read_image(PIXELS, ImageRule(8))
    )


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_16_bit_grayscale(tmp_path, suffix):
    values = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(values * 257).save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(
        read_image(tmp_path / f"a.{suffix}", ImageRule(16, 1))[..., 0], values
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparent_is_white(tmp_path, mode):
    image = Image.fromarray(PIXELS).convert(mode)
    image.putalpha(0)
    image.save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png", ImageRule(8)) == 255).all()


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("L", "PNG"), ("P", "GIF"), ("1", "BMP"), ("CMYK", "TIFF"), ("RGB", "WEBP"), ("RGB", "PNG")],
)
def test_modes_and_formats_match_their_rgb_equivalent(tmp_path, mode, image_format):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(tmp_path / "a.JPG", image_format, lossless=True)
    equivalent = np.asarray(image.convert("RGB"))
    np.testing.assert_array_equal(
        read_image(tmp_path / "a.JPG", ImageRule(8)), read_image(equivalent, ImageRule(8))
    )


@pytest.mark.parametrize("shape", [(1500, 2000), (200, 3000), (20, 20)])
def test_resizing_antialiases(tmp_path, shape):
    Image.fromarray(np.uint8(np.indices(shape).sum(0) % 2 * 255)).save(tmp_path / "a.jpg")
    pixels = read_image(tmp_path / "a.jpg", ImageRule(8))
    assert pixels.shape == (8, 8, 3)
    assert np.abs(pixels - 127.5).max() < 12


def encode_png(*chunks):
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def encode_png_header(side):
    return encode_png(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0), b"IDAT")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello", "not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        (encode_png_header(13_300), "175,000,000 pixels"),
        (encode_png_header(90_000), "175,000,000 pixels"),
    ],
)
def test_unreadable_files_name_file_and_cause(tmp_path, content, cause):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(pv.UserError, match=rf"a\.jpg.*{cause}"):
        read_image(tmp_path / "a.jpg", ImageRule(8))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_truncated_files_are_rejected(tmp_path, image_format):
    path = tmp_path / "a.jpg"
    Image.fromarray(PIXELS).save(path, image_format)
    content = path.read_bytes()
    for length in np.random.default_rng(0).integers(len(content) - 40, size=15):
        path.write_bytes(content[:length])
        with pytest.raises(pv.UserError, match=r"a\.jpg"):
            read_image(path, ImageRule(8))


@pytest.mark.parametrize(
    ("array", "cause"), [(PIXELS / 255, "float64"), (PIXELS.transpose(2, 0, 1), "channel-first")]
)
def test_invalid_arrays_are_rejected(array, cause):
    with pytest.raises(pv.UserError, match=cause):
        read_image(array, ImageRule(8))


def test_large_split_is_decoded_once_into_a_memory_map(tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_vit.data.split._IN_MEMORY_BYTES", 10)
    split = pv.load_dataset(write_image_directory(tmp_path, {"a": 30, "b": 5})).train
    pixels = split.load_pixels(ImageRule(8), threads=2)
    assert isinstance(pixels, np.memmap) and split.load_pixels(ImageRule(8)) is pixels
    np.testing.assert_array_equal(pixels, [read_image(path, ImageRule(8)) for path in split.images])


RED = Image.new("RGB", (6, 4), (220, 40, 30))
RAMP = np.linspace(0, 1, 1024).reshape(32, 32)
GRAY = ImageRule(channels=1)


def test_invalid_metadata_is_ignored_but_orientation_is_applied(tmp_path):
    tags = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", 282, 2, 3, b"72")
    RED.save(tmp_path / "mistyped.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    assert read_image(tmp_path / "mistyped.jpg", ImageRule()).shape == (6, 4, 3)
    text_chunks = PngImagePlugin.PngInfo()
    text_chunks.add_itxt("XML:com.adobe.xmp", "<x/>" * 400_000, zip=True)
    for metadata in (
        {"exif": b"Exif\0\0" + bytes(16)},
        {"pnginfo": text_chunks},
        {"icc_profile": b"broken"},
    ):
        RED.save(tmp_path / "a.png", **metadata)
        np.testing.assert_array_equal(read_image(tmp_path / "a.png", ImageRule()), RED)


def test_color_profile_is_applied_and_srgb_is_unchanged(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ")
    red_and_blue_swapped = red_and_blue_swapped.replace(b"?XYZ", b"bXYZ")
    RED.save(tmp_path / "a.png", icc_profile=red_and_blue_swapped)
    assert np.abs(read_image(tmp_path / "a.png", ImageRule(2)) - (30, 40, 220)).max() <= 1
    Image.fromarray(PIXELS).save(tmp_path / "a.png", icc_profile=srgb)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", ImageRule()), PIXELS)


def test_a_cmyk_profile_is_applied(tmp_path):
    # An ICC profile of a press whose inks print middle gray, and black only all together.
    ramp = bytes(range(256))
    corners = bytes([255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128])  # in Lab
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + (65536 * np.eye(3)).astype(">i4").tobytes()
    table += 4 * ramp + corners + 3 * ramp
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    Image.new("CMYK", (4, 4), (255, 0, 0, 0)).save(tmp_path / "a.jpg", icc_profile=profile)
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg", ImageRule(2)), 119, atol=3)


def test_unusual_tiffs_match_their_8_bit_equivalent(tmp_path):
    equivalent = (RAMP * 255).round().astype(np.uint8)
    path = tmp_path / "a.tif"
    for stored, tags, expected in [
        (equivalent.astype(np.int32), {}, equivalent),
        (((1 - RAMP) * 65535).astype(np.uint16), {262: 0}, equivalent),
        (equivalent[:16], {274: 6}, np.rot90(equivalent[:16], -1)),
    ]:
        Image.fromarray(stored).save(path, tiffinfo=tags)
        np.testing.assert_allclose(read_image(path, GRAY)[..., 0], expected, atol=1)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 4095, np.uint16),
        (51_200, 52_200, np.uint16),
        (-1000, 2000, np.int32),
        (3, 4, np.float32),
    ],
)
def test_high_bit_depth_images_share_one_value_range(tmp_path, low, high, dtype):
    paths = [tmp_path / "dark.tif", tmp_path / "bright.tif"]
    for path, start in zip(paths, (0, 0.5)):
        values = (low + (start + RAMP / 2) * (high - low)).astype(dtype)
        values[5, 5] = 65535  # a hot pixel
        Image.fromarray(values).save(path)
    split = pv.Split(np.array(paths), [0, 1])
    rule = ImageRule(32, 1, value_range=pv.Data(split, split, "ab").get_value_range())
    np.testing.assert_allclose(split.load_pixels(rule).mean(axis=(1, 2, 3)), [64, 191], atol=2)
    np.testing.assert_array_equal(split.load_pixels(rule)[0], read_image(paths[0], rule))
    with pytest.raises(pv.UserError, match=r"dark\.tif.*more than 8 bits"):
        read_image(paths[0], GRAY)


def test_white_drawing_on_transparent_background_stays_visible():
    drawing = np.full((8, 8, 4), 255, np.uint8)
    drawing[..., 3] = np.eye(8) * 255
    np.testing.assert_array_equal(read_image(drawing, GRAY)[..., 0], np.eye(8) * 255)


def test_the_resize_rules():
    wide = np.full((8, 32), 100, np.uint8)
    wide[:, :4] = 250
    crop, squash, pad = (read_image(wide, ImageRule(8, 1, rule))[..., 0] for rule in RESIZE_RULES)
    assert (crop == 100).all() and (squash[:, 0] > 200).all()
    assert (pad[3:5, 0] > 200).all() and not pad[:3].any() and not pad[5:].any()
    assert read_image(np.ones((1, 900), np.uint8), ImageRule(8, 1, "pad")).sum() == 8
    with pytest.raises(pv.UserError, match="crop, squash, pad"):
        ImageRule(8, resize="stretch")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="POSIX only")
def test_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "p.png")
    with pytest.raises(pv.UserError, match=r"p\.png.*pipe"):
        read_image(tmp_path / "p.png", ImageRule(8))


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_decode_cache_is_reused_and_changes_no_pixel(tmp_path, monkeypatch, cache_bytes):
    monkeypatch.setattr("paddle_vit.data.split._DECODE_CACHE_BYTES", cache_bytes)
    paths = [tmp_path / f"{side}.jpg" for side in (8, 40, 600)]
    for path in paths:
        Image.fromarray(PIXELS).resize((int(path.stem),) * 2).save(path)
    expected = [read_image(path, ImageRule(8)) for path in paths]
    split = pv.Split(np.array(paths), [0, 0, 0])
    split.get_digests()
    if cache_bytes:
        paths[0].unlink(), paths[1].unlink()
    np.testing.assert_array_equal(split.load_pixels(ImageRule(8)), expected)


def test_12_bit_color_is_rejected(tmp_path):
    rows = b"\0" + np.array([4095, 2000, 0], ">u2").tobytes()
    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    (tmp_path / "a.png").write_bytes(encode_png(header, b"IDAT" + zlib.compress(rows), b"IEND"))
    with pytest.raises(pv.UserError, match="12 bits or fewer"):
        read_image(tmp_path / "a.png", ImageRule())


@pytest.mark.parametrize("resize", RESIZE_RULES)
@pytest.mark.parametrize("resample", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_resample_selects_the_pillow_filter(resize, resample):
    image = Image.fromarray(PIXELS[:18])
    spec = ModelSpec(("a",), (0,) * 3, (1,) * 3, 8, resize=resize, resample=resample)
    rule = ModelSpec.from_dict(spec.to_dict()).rule
    expected = image.resize((8, 8), Image.Resampling[resample.upper()])
    np.testing.assert_array_equal(read_image(image, rule), expected)


def test_resample_defaults_to_bicubic_and_is_validated():
    stored = ModelSpec(("a",), (0,), (1,)).to_dict()
    assert ModelSpec.from_dict(stored).resample == ImageRule(8).resample == "bicubic"
    for value in ("BILINEAR", 2, None, []):
        with pytest.raises(pv.UserError, match=r"resample must be one of .*bilinear"):
            ModelSpec.from_dict(stored | {"resample": value})


def test_large_png_text_loads_in_threads_and_pillow_keeps_its_limit(tmp_path):
    text_chunks = PngImagePlugin.PngInfo()
    text_chunks.add_itxt("XML:com.adobe.xmp", 'tiff:Orientation="6"' + " " * 2**21, zip=True)
    RED.save(path := tmp_path / "a.png", pnginfo=text_chunks)
    with ThreadPoolExecutor(4) as pool:
        shapes = set(pool.map(lambda _: read_image(path, ImageRule()).shape, range(16)))
    assert shapes == {(6, 4, 3)}
    with pytest.raises(ValueError, match="MAX_TEXT_CHUNK"):
        Image.open(path)


@pytest.mark.parametrize("mode", ["I;16", "F", "RGBA", "LA", "P"])
def test_strip_size_changes_no_pixel(monkeypatch, mode):
    values = np.random.default_rng(0).integers(65536, size=(23, 9), dtype=np.uint16)
    image = Image.fromarray(values).convert(mode) if mode in ("I;16", "F") else None
    if image is None:
        image = Image.fromarray(np.dstack([PIXELS, PIXELS[::-1, :, 0]])).convert(mode)
    expected = read_image(image, ImageRule())
    monkeypatch.setattr(image_io, "_STRIP_PIXELS", 50)
    np.testing.assert_array_equal(read_image(image, ImageRule()), expected)


@pytest.mark.parametrize("width", [1, 2, 167, 500, 501, 1501, 3000])
def test_value_range_equals_the_quantiles_of_all_finite_values(monkeypatch, width):
    monkeypatch.setattr(image_io, "_STRIP_PIXELS", 50)
    values = np.random.default_rng(width).normal(size=(5, width)).astype(np.float32)
    values[1], values[3] = np.nan, np.inf
    expected = np.quantile(values[::2], [0.001, 0.999], method="nearest")
    assert image_io.measure_value_range(Image.fromarray(values)) == tuple(expected)


MEASURE_MEMORY = """
import re, sys
from pathlib import Path
from paddle_vit.data import image_io
from paddle_vit.threads import map_parallel

def get_bytes(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

image_io._LARGE_IMAGE_PIXELS, image_io._STRIP_PIXELS = 1 << 20, 1 << 16
image_io.get_image_formats()
before = get_bytes("VmRSS")
map_parallel(lambda path: image_io.read_image(path, image_io.ImageRule(8)), sys.argv[1:], 2)
print(get_bytes("VmHWM") - before, get_bytes("VmRSS") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_images_use_bounded_memory_and_release_it(tmp_path):
    side, paths = 2500, [tmp_path / "16_bit.png", tmp_path / "alpha.png"]
    Image.new("I;16", (side, side), 257).save(paths[0], compress_level=1)
    Image.new("RGBA", (side, side), (9, 9, 9, 99)).save(paths[1], compress_level=1)
    output = subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, *paths])
    peak_bytes_per_pixel, retained_bytes_per_pixel = (int(n) / side**2 for n in output.split())
    assert peak_bytes_per_pixel < 14 and retained_bytes_per_pixel < 3


@pytest.mark.parametrize(
    ("resize", "resized_size", "box"),
    [("crop", (66, 40), (17, 4, 49, 36)), ("squash", (40, 40), (4, 4, 36, 36))],
)
def test_crop_fraction_equals_a_resize_then_a_center_crop(resize, resized_size, box):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 100, 3), dtype="u1"))
    expected = image.resize(resized_size, Image.Resampling.BICUBIC).crop(box)
    actual = pv.read_image(image, ImageRule(32, resize=resize, crop_fraction=0.8))
    np.testing.assert_allclose(actual.astype(int), np.asarray(expected), atol=1)
