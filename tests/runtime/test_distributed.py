import json
import os
import sys
from pathlib import Path

import paddle
import pytest
from helpers import TINY, assert_same_weights, format_options, run_python, write_image_directory

import paddle_vit as pv
from paddle_vit.runtime import device, distributed

needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="Paddle's CPU collectives need Linux"
)


@needs_linux
def test_two_ranks_equal_one_and_write_no_environment(tmp_path):
    # 17 training images in batches of 8: the last batch leaves one rank with an empty shard.
    write_image_directory(tmp_path / "split" / "train", {"a": 11, "b": 6})
    write_image_directory(tmp_path / "split" / "test", {"a": 2, "b": 1}, ".jpg")
    fields = {**TINY, "data": tmp_path / "split", "epochs": 2, "batch_size": 8, "sparsity": 0.5}
    fields |= {"optimizer": "sgd", "lr": 0.1}
    single_rank = pv.fit(pv.get_recipe("fast", **fields, bf16=False), out=tmp_path / "one")
    arguments = [
        "-m",
        "paddle_vit.train",
        "--no-bf16",
        *format_options(recipe="fast", out="two", **fields),
    ]
    directories = dict.fromkeys(["HOME", "TMPDIR"], str(tmp_path))
    process = run_python(
        *arguments, "--ranks", 2, cwd=tmp_path, env={**directories, "TOKEN": "a-secret-value"}
    )
    assert process.returncode == 0, process.stdout.decode() + process.stderr.decode()
    assert b"2 ranks" in process.stderr
    assert_same_weights(tmp_path / "one", tmp_path / "two", tolerance=1e-5)
    lines = (tmp_path / "two" / "history.jsonl").read_text(encoding="utf-8").splitlines()
    assert len(lines) == 2
    for expected, actual in zip(single_rank.history, map(json.loads, lines)):
        assert actual == pytest.approx({**expected, "seconds": actual["seconds"]}, abs=1e-5)
    assert pv.Pruner(pv.load(tmp_path / "two" / "finished.pdparams").model).sparsity == 0.5
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"a-secret-value" in path.read_bytes() for path in written)


def list_listening_addresses():
    """Return the local address of each TCP socket on which this process listens."""
    descriptors = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    tables = [table.read_text().splitlines()[1:] for table in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in descriptors]


def sum_and_exit_early(output_directory):
    rank = distributed.get_rank()
    total = distributed.sum_values([rank + 1] * 100_000)  # larger than a socket's buffer
    report = {"sums": sorted(set(total.tolist())), "listening": list_listening_addresses()}
    if rank == 0:
        with pytest.raises((ConnectionError, RuntimeError, OSError)):
            distributed.sum_values([0])
    (output_directory / f"{rank}.json").write_text(json.dumps(report), encoding="utf-8")


@needs_linux
def test_local_ranks_listen_on_no_socket_and_detect_an_exited_rank(tmp_path):
    assert distributed.spawn_ranks(sum_and_exit_early, 2, tmp_path) == 0
    for rank in range(2):
        report = json.loads((tmp_path / f"{rank}.json").read_text(encoding="utf-8"))
        assert report == {"sums": [3], "listening": []}


SIGNAL_SCRIPT = """
import os, signal, sys, time
from paddle_vit.runtime import distributed

def wait_for_signals():
    missing = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
    for number in missing:
        signal.signal(number, lambda number, _: missing.discard(number))
    for number in sorted(missing):
        os.kill(os.getppid(), number)
    while missing:
        time.sleep(0.01)
    return 7

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.exit(distributed.spawn_ranks(wait_for_signals, 1))
"""


@needs_linux
def test_signals_are_forwarded_and_the_exit_status_is_returned(tmp_path):
    (tmp_path / "ranks.py").write_text(SIGNAL_SCRIPT, encoding="utf-8")
    assert run_python("ranks.py", cwd=tmp_path).returncode == 7


@pytest.fixture
def two_gpus(monkeypatch):
    """Mock a GPU build of Paddle, and return the list of the devices that have been set."""
    devices = ["gpu:0"]
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(paddle, "get_device", lambda: devices[-1])
    monkeypatch.setattr(paddle, "set_device", devices.append)
    return devices


@pytest.mark.parametrize("choice", ["gpu:0", "gpu:1", "cpu"])
def test_the_default_device_is_the_one_set_in_paddle(two_gpus, choice):
    paddle.set_device(choice)
    assert device.resolve_device(None) == choice
    assert device.resolve_device("gpu:1") == "gpu:1"
    with pytest.raises(pv.UserError, match="detects 2 GPUs"):
        device.resolve_device("gpu:2")


def test_cpu_tensors_use_gloo_under_a_gpu_launcher(two_gpus, monkeypatch):
    backends = []

    def init_parallel_env():
        backends.append(os.environ["PADDLE_DISTRI_BACKEND"])
        paddle.set_device("gpu:1")

    monkeypatch.setenv("PADDLE_DISTRI_BACKEND", "nccl")
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(paddle.distributed, "init_parallel_env", init_parallel_env)
    monkeypatch.setattr(paddle.distributed, "all_reduce", lambda tensor: tensor.scale_(2))
    with device.use_device("cpu"):
        assert distributed.sum_values([1, 2]).tolist() == [2, 4]
        assert (backends, paddle.get_device()) == (["gloo"], "cpu")
