import bz2
import contextlib
import gzip
import hashlib
import http.server
import lzma
import pickle
import shutil
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import MaliciousPickle, create_random_pixels
from noise_files import PETS, write_noise_directory

import paddle_vit as pv
from paddle_vit.data import builtin, download, factory

PIXELS = create_random_pixels(10, size=32)


def write_cifar(directory, is_cifar100=True, replace=None):
    rows = PIXELS.transpose(0, 3, 1, 2).reshape(10, -1)
    if is_cifar100:
        inner, members = "cifar-100-python", {"meta": {"fine_label_names": ["a", "b"]}}
        members |= {m: {"data": rows, "fine_labels": [0, 1] * 5} for m in ("train", "test")}
    else:
        inner, members = "cifar-10-batches-py", {"batches.meta": {b"label_names": [b"a", b"b"]}}
        names = ["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]
        members |= {m: {b"data": rows, b"labels": [0, 1] * 5} for m in names}
    extracted = directory / "extracted" / inner
    extracted.mkdir(parents=True)
    for name, content in members.items():
        (extracted / name).write_bytes(replace or pickle.dumps(content, protocol=4))
    archive = directory / f"cifar-{100 if is_cifar100 else 10}-python.tar.gz"
    with tarfile.open(archive, "w:gz") as file:
        file.add(extracted, inner)
    return archive, extracted


@pytest.mark.parametrize("is_cifar100", [True, False])
def test_every_form_of_cifar_is_the_same_data(tmp_path, monkeypatch, is_cifar100):
    archive, extracted = write_cifar(tmp_path, is_cifar100)
    monkeypatch.setenv("PADDLE_VIT_DATA", str(tmp_path))
    name = "cifar100" if is_cifar100 else "cifar10"
    for source in (archive, tmp_path, extracted, extracted.parent, name):
        data = pv.load_dataset(source)
        np.testing.assert_array_equal(data.test.images, PIXELS)
        assert (data.classes, len(data.train)) == (("a", "b"), 10 if is_cifar100 else 50)
        assert not data.is_builtin and data.name != name


def test_cifar10_under_the_name_of_cifar100(tmp_path, monkeypatch):
    write_cifar(tmp_path, is_cifar100=False)[0].rename(tmp_path / "cifar-100-python.tar.gz")
    monkeypatch.setenv("PADDLE_VIT_DATA", str(tmp_path))
    with pytest.raises(pv.UserError, match="contains cifar10, not cifar100"):
        pv.load_dataset("cifar100")


def test_truncated_archive_is_rejected(tmp_path):
    archive, _ = write_cifar(tmp_path)
    content = archive.read_bytes()
    for length in [0, len(content) - 1, *np.random.default_rng(0).integers(len(content), size=20)]:
        archive.write_bytes(content[:length])
        with pytest.raises(pv.UserError, match="truncated"):
            pv.load_dataset(archive)


@pytest.mark.parametrize("compress", [lzma.compress, bz2.compress])
def test_damaged_archive_is_rejected(tmp_path, compress):
    archive, _ = write_cifar(tmp_path)
    content = compress(gzip.decompress(archive.read_bytes()))
    for offset in np.random.default_rng(0).integers(len(content) - 40, size=12):
        damaged = bytearray(content)
        damaged[offset] ^= 0xFF
        archive.write_bytes(damaged)
        with pytest.raises(pv.UserError, match=archive.name):
            pv.load_dataset(archive)


def write_idx_files(directory, image_shape=(3, 4, 4)):
    paths = [directory / name for name in builtin.MNIST_FILES]
    for path, shape in zip(paths, [image_shape, image_shape[:1]] * 2):
        header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
        path.write_bytes(header + bytes(int(np.prod(shape))))
    return paths


@pytest.mark.parametrize("shape", [(0, 4, 4), (3, 0, 4), (3, 4, 0)])
def test_idx_file_with_a_zero_dimension_is_rejected(tmp_path, shape):
    write_idx_files(tmp_path, shape)
    with pytest.raises(pv.UserError, match=r"train-images.*zero dimension"):
        pv.load_dataset(tmp_path)


def test_mutated_idx_files_are_read_or_named_in_an_error(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(200):
        path = write_idx_files(tmp_path)[rng.integers(4)]
        content = bytearray(path.read_bytes())
        content[rng.integers(min(16, len(content)))] = rng.choice([0, 1, 2, 8, 255])
        path.write_bytes(content[: rng.integers(1, 2 * len(content))])
        try:
            assert pv.load_dataset(tmp_path).train.images.size
        except pv.UserError as error:
            assert "ubyte" in str(error)


def test_a_cifar_pickle_runs_no_code(tmp_path):
    for source in write_cifar(tmp_path, replace=MaliciousPickle(tmp_path / "executed").dumps()):
        with pytest.raises(pv.UserError, match="mkdir"):
            pv.load_dataset(source)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("seed", range(4))
def test_mnist_round_trip_and_truncation(tmp_path, seed):
    rng, is_gzipped = np.random.default_rng(seed), seed % 2
    count = int(rng.integers(1, 30))
    images = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
    labels = rng.integers(10, size=count, dtype=np.uint8)
    for name, array in zip(builtin.MNIST_FILES, [images, labels] * 2):
        content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        content += array.tobytes()
        path = tmp_path / (name + ".gz" * is_gzipped)
        path.write_bytes(gzip.compress(content) if is_gzipped else content)
    data = pv.load_dataset(tmp_path)
    np.testing.assert_array_equal(data.train.images[..., 0], images)
    np.testing.assert_array_equal(data.test.labels, labels)
    assert data.name == tmp_path.name and not data.is_builtin
    path.write_bytes(path.read_bytes()[: rng.integers(path.stat().st_size)])
    with pytest.raises(pv.UserError, match="t10k-labels"):
        pv.load_dataset(tmp_path)


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    """Return a function that points cifar100 at the given mirror kinds on a loopback server."""
    content, shutdown_event = write_cifar(tmp_path / "published")[0].read_bytes(), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            kind = self.path.split("/")[1]
            body = b"<html>sign in</html>" if kind == "html" else content
            self.send_response(503 if kind == "busy" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if kind in ("half", "stall", "slow") else body)
            with contextlib.suppress(OSError):  # until the client disconnects
                while kind == "slow" and not shutdown_event.wait(0.05):
                    self.wfile.write(b"12345")
            if kind == "stall":
                shutdown_event.wait(10)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PADDLE_VIT_DATA", str(tmp_path / "data"))

    def set_mirrors(*kinds):
        urls = [f"http://127.0.0.1:{server.server_port}/{kind}/" for kind in kinds]
        files = {"cifar-100-python.tar.gz": hashlib.md5(content).hexdigest()}
        factory.DOWNLOADS["cifar100"] = "cifar", urls, files

    yield set_mirrors
    shutdown_event.set()
    server.shutdown()
    server.server_close()


def test_failed_downloads_leave_no_file_and_a_successful_one_is_cached(tmp_path, mirrors):
    mirrors("busy", "html", "half", "stall", "slow")
    with pytest.raises(pv.UserError, match=r"503.*MD5.*timed out.*too slow.*--data PATH"):
        pv.load_dataset("cifar100")
    assert not list((tmp_path / "data").iterdir())
    mirrors("half", "good")
    assert len(pv.load_dataset("cifar100").train) == 10
    mirrors()
    assert len(pv.load_dataset("cifar100").train) == 10


def test_truncated_archive_is_downloaded_again_only_in_the_paddle_cache(
    tmp_path, monkeypatch, mirrors
):
    mirrors("good")
    truncated = (tmp_path / "published/cifar-100-python.tar.gz").read_bytes()[:9000]
    cache = Path.home() / ".cache/paddle/dataset/cifar"
    for directory in cache, tmp_path / "data":
        directory.mkdir(parents=True)
        (directory / "cifar-100-python.tar.gz").write_bytes(truncated)
    with pytest.raises(pv.UserError, match="truncated"):
        pv.load_dataset("cifar100")
    monkeypatch.delenv("PADDLE_VIT_DATA")
    assert len(pv.load_dataset("cifar100").train) == 10


def test_builtin_dataset_is_identified_by_content(tmp_path, monkeypatch):
    archive, extracted = write_cifar(tmp_path)
    monkeypatch.setitem(
        builtin.SIGNATURES, "cifar100", builtin.compute_signature(pv.load_dataset(archive))
    )
    rows = PIXELS.transpose(0, 3, 1, 2).reshape(10, -1)
    for labels, name in ([1, 0] * 5, "cifar100"), ([0, 1] * 5, "cifar-100-python"):
        (extracted / "train").write_bytes(
            pickle.dumps({"data": rows[::-1].copy(), "fine_labels": labels})
        )
        data = pv.load_dataset(extracted).limited(4)
        assert (data.name, data.is_builtin) == (name, name == "cifar100")


def test_directory_with_a_builtin_dataset_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_noise_directory(tmp_path / "mnist")
    with pytest.raises(pv.UserError, match=r"both a built-in dataset and a directory.*\..mnist"):
        pv.load_dataset("mnist")
    data = pv.load_dataset("./mnist")
    assert data.classes == PETS and data.name not in builtin.BUILTIN_NAMES


@pytest.mark.parametrize(
    ("member", "kind", "cause"),
    [
        ("cat/1.jpg", "zip", "an archive; extract it"),
        ("cat/1.jpg", "gztar", "an archive of images; extract it"),
        ("cifar-100-binary/train.bin", "gztar", "binary version"),
        ("cifar-10-batches-bin/test_batch.bin", None, "binary version"),
    ],
)
def test_unsupported_archives_are_identified(tmp_path, member, kind, cause):
    path = tmp_path / "content" / member
    path.parent.mkdir(parents=True)
    path.touch()
    archive = kind and shutil.make_archive(tmp_path / "set", kind, tmp_path / "content")
    with pytest.raises(pv.UserError, match=cause):
        pv.load_dataset(archive or path.parent)


def test_glyphs_are_deterministic_and_limits_are_stratified():
    data = pv.load_dataset("glyphs")
    np.testing.assert_array_equal(data.test.images, pv.load_dataset("glyphs").test.images)
    assert set(np.bincount(data.limited(25).train.labels)) == {2, 3}
    holdout = data.split_holdout(100)
    assert not {i.tobytes() for i in holdout.test.images} & {
        i.tobytes() for i in holdout.train.images
    }
    assert (len(holdout.train), np.bincount(holdout.test.labels).tolist()) == (3900, [10] * 10)
