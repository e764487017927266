from pathlib import Path

import numpy as np
import pytest

import paddle_vit as pv
from paddle_vit.inference import serialization

FORMAT_2 = Path(__file__).parent.parent / "format_2"


def write_checkpoint(path, kind):
    classifier = pv.load(FORMAT_2 / "finished.pdparams")
    if kind == "resume":
        serialization.write_arrays(path, *serialization.read_arrays(FORMAT_2 / "resume.pdstate"))
    else:
        classifier.save(path, packed=kind == "packed")
    assert pv.load(path).classes == classifier.classes
    return path.read_bytes()


def assert_bit_flips_are_detected(path, content, bits):
    for bit in bits:
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with pytest.raises(pv.UserError, match="damaged"):
            pv.load(path, head=2)


@pytest.mark.parametrize("kind", ["weights", "packed", "resume"])
def test_bit_flip_is_detected(tmp_path, kind):
    content = write_checkpoint(tmp_path / "a", kind)
    bits = np.random.default_rng(0).integers(8 * len(content), size=100).tolist()
    assert_bit_flips_are_detected(tmp_path / "a", content, bits)


def test_bit_flip_cannot_disable_checksum_verification(tmp_path):
    content = write_checkpoint(tmp_path / "a", "weights")
    marker, version = content.rindex(b"\npaddle_vit "), content.rindex(b'"version"')
    trailer = content.rindex(b', "checksum"')
    offsets = [*range(marker - 1, marker + 13), *range(version, version + 13)]
    offsets += range(trailer, len(content))
    bits = [8 * offset + bit for offset in offsets for bit in range(8)]
    assert_bit_flips_are_detected(tmp_path / "a", content, bits)
