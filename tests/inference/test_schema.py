"""A malformed file with a valid checksum loads and works, or raises a one-line `UserError`.

Set PADDLE_VIT_FUZZ_CASES for a longer run.
"""

import copy
import json
import os
import pickle
import random
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import create_random_pixels

import paddle_vit as pv
from paddle_vit.inference.serialization import read_arrays
from paddle_vit.training.state import read_state

TESTS = Path(__file__).parent.parent
FORMATS = sorted(path.parent.name for path in TESTS.glob("format_?/finished.pdparams"))
CASE_COUNT = int(os.environ.get("PADDLE_VIT_FUZZ_CASES", "12"))  # per file
DELETE = object()
VALUES = [
    *(DELETE, None, True, -1, 0, 1, 2, 3, 2.5, 10**30, 10**400, float("nan"), float("inf")),
    *("", "x", "AAAA", "all", "é\n", "resume", "packed", "weights", "onnx"),
    *([], [1], [[]], ["a", 1], [None] * 3, {}, {"a": 1}),
]


def read_raw_file(path):
    metadata = json.loads(path.read_bytes().rpartition(b"\npaddle_vit ")[2])
    metadata.pop("checksum", None)
    return read_arrays(path)[0], metadata


def write_raw_file(path, arrays, metadata_text):
    content = pickle.dumps(arrays, protocol=4) + b"\npaddle_vit " + metadata_text[:-1].encode()
    path.write_bytes(content + b', "checksum": "%08x"}\n' % zlib.crc32(content))
    return path


def mutate_metadata(metadata, rng):
    """Replace or delete one value at a random depth, and return a description of the change."""
    container, keys = metadata, []
    while True:
        keys.append(rng.choice(list(container) if isinstance(container, dict) else [0, -1]))
        child = container[keys[-1]]
        if not child or not isinstance(child, dict | list) or rng.random() < 0.2:
            break
        container = child
    if (value := rng.choice(VALUES)) is DELETE:
        del container[keys[-1]]
    else:
        container[keys[-1]] = copy.deepcopy(value)
    return f"{keys} = {value!r:.40}"


def mutate_arrays(arrays, rng):
    key = rng.choice(list(arrays))
    array = arrays.pop(key)
    changes = {
        "delete": {},
        "rename": {rng.choice(["x", "x:mask", f"{key}:x", f"x{key}"]): array},
        "truncate": {key: array.ravel()[:-1]},
        "scalar": {key: np.zeros((), array.dtype)},
        "add an axis": {key: array[None]},
        "negate": {key: -array.astype(np.int64)},
        "cast": {key: array.astype(rng.choice([bool, np.uint16, np.float64]))},
    }
    name = rng.choice(list(changes))
    arrays |= changes[name]
    return f"{name} {key}"


def generate_mutated_files(source, path, count):
    rng, original = random.Random(source.parent.name + source.name), read_raw_file(source)
    for _ in range(count):
        arrays, metadata = copy.deepcopy(original)
        is_array_case = rng.random() < 0.25
        change = mutate_arrays(arrays, rng) if is_array_case else mutate_metadata(metadata, rng)
        write_raw_file(path, arrays, json.dumps(metadata))
        yield change


def find_unclear_errors(changes, action):
    failures = []
    for change in changes:
        try:
            action()
        except Exception as error:
            if not isinstance(error, pv.UserError) or "\n" in str(error):
                failures.append(f"{change}: {error!r:.200}")
    return failures


def create_stored_data():
    return pv.Data(*[pv.Split(create_random_pixels(24), np.arange(24) % 3)] * 2, "abc")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", float("inf"), r"version is inf; expected an integer >= 1"),
        ("version", "2", r"version is '2'"),
        ("version", 0, r"version is 0"),
        ("kind", [], r"kind is \[\]; expected one of"),
        ("witness", "x", r"witness is 'x'; expected an object"),
        ("witness", {"logits": [1.0]}, r"witness\.tolerance is missing"),
        ("witness", {"logits": [None], "tolerance": 0}, r"witness\.logits\[0\] is None"),
        ("familiar", {"directions": "", "classes": 0, "threshold": 0}, r"familiar\.classes is 0"),
        ("familiar", {"directions": "", "classes": 3, "threshold": 0}, r"familiar\.directions"),
        ("temperature", 0, r"temperature is 0; expected a positive"),
        ("acceptance_thresholds", {"a": 2}, r"thresholds\['a'\] is 2; expected a number from 0"),
        ("acceptance_thresholds", {"z": 0.5}, r"acceptance_thresholds .* 'z'"),
    ],
)
def test_error_names_the_file_and_the_malformed_key(tmp_path, key, value, message):
    source = TESTS / "format_2/finished.pdparams"
    pv.load(source).save(tmp_path / "a.pdparams")
    arrays, metadata = read_raw_file(tmp_path / "a.pdparams")
    path = write_raw_file(tmp_path / "b.pdparams", arrays, json.dumps(metadata | {key: value}))
    with pytest.raises(pv.UserError, match=rf"b\.pdparams.*{message}"):
        pv.load(path)


@pytest.mark.parametrize("array", [None, np.zeros(3, np.float32), np.zeros(8)])
def test_malformed_optimizer_state_is_rejected(tmp_path, array):
    arrays, metadata = read_raw_file(TESTS / "format_2/resume.pdstate")
    name = "optimizer:model.emb.bias/moment1_0"
    arrays = {key: value for key, value in (arrays | {name: array}).items() if value is not None}
    write_raw_file(tmp_path / "resume.pdstate", arrays, json.dumps(metadata))
    with pytest.raises(pv.UserError, match=r"resume\.pdstate: optimizer:model\.emb\.bias"):
        read_state(tmp_path)


def test_malformed_onnx_metadata_is_rejected(tmp_path):
    content = (TESTS / "format_2/model.onnx").read_bytes()
    (tmp_path / "a.onnx").write_bytes(content.replace(b'"threshold"', b'"thresholt"'))
    with pytest.raises(pv.UserError, match=r"a\.onnx: metadata\.familiar\.threshold is missing"):
        pv.load(tmp_path / "a.onnx")


def test_deeply_nested_metadata_is_rejected(tmp_path):
    text = '{"origin": ' + "[" * 100_000 + "]" * 100_000 + "}"
    with pytest.raises(pv.UserError, match="damaged"):
        pv.load(write_raw_file(tmp_path / "a.pdparams", {}, text))


@pytest.mark.parametrize("directory", FORMATS)
@pytest.mark.parametrize("name", ["finished.pdparams", "finished.packed"])
def test_fuzzed_weights_work_or_raise_a_user_error(tmp_path, directory, name):
    def use_weights():
        classifier = pv.load(tmp_path / name, threads=1)
        classifier.predict(create_random_pixels(1))
        classifier.provenance.contains(create_stored_data().test)

    changes = generate_mutated_files(TESTS / directory / name, tmp_path / name, CASE_COUNT)
    assert not (errors := find_unclear_errors(changes, use_weights)), "\n".join(errors)


@pytest.mark.parametrize("directory", FORMATS)
def test_fuzzed_resume_state_resumes_or_raises_a_user_error(tmp_path, monkeypatch, directory):
    def resume_run():
        try:
            pv.fit(recipe, create_stored_data(), tmp_path, resume=True, threads=1)
        finally:
            for path in tmp_path.iterdir():
                path.unlink()

    monkeypatch.setattr("paddle_vit.plots.figure.render_figure", lambda _: b"")  # it is slow
    source = TESTS / directory / "resume.pdstate"
    recipe = pv.Recipe(**read_arrays(source)[1]["recipe"])
    changes = generate_mutated_files(source, tmp_path / "resume.pdstate", CASE_COUNT // 3)
    assert not (errors := find_unclear_errors(changes, resume_run)), "\n".join(errors)
