import sys

import numpy as np
import paddle
import pytest
from helpers import run_python
from small_models import needs_onednn

from paddle_vit.runtime.onednn.binding import FP32
from paddle_vit.runtime.onednn.ops import Algebra
from paddle_vit.runtime.verification import is_onednn_available
from paddle_vit.threads import _read_cpu_quota
from paddle_vit.training.optimizer import orthogonalize

COUNT_THREADS_SCRIPT = """
import os, numpy as np, paddle_vit as pv
from paddle_vit.runtime.engine import run_forward
model = pv.ViT(num_layers=1, hidden=128, mlp_hidden=128)
for threads, count in (1, 8), (2, 64), (2, 1):
    before = len(os.listdir("/proc/self/task"))
    run_forward(model, np.ones((count, 3, 32, 32), np.float32), threads)
    print(len(os.listdir("/proc/self/task")) - before)
"""


@needs_onednn
def test_onednn_is_available_on_x86():
    assert is_onednn_available(FP32)


@needs_onednn
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_thread_count_overrides_omp_num_threads():
    process = run_python("-c", COUNT_THREADS_SCRIPT, env={"OMP_NUM_THREADS": "4"})
    one_worker, two_workers, openmp_threads = map(int, process.stdout.split())
    assert one_worker == 1 and two_workers <= 2
    assert openmp_threads in (1, 2)  # OpenMP may add a monitor thread


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, float("inf")),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
    ],
)
def test_cpu_quota_is_read_from_cgroups(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert _read_cpu_quota(tmp_path) == cores


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
@pytest.mark.parametrize("backend", ["numpy", "tensor", pytest.param("onednn", marks=needs_onednn)])
def test_orthogonalize_on_each_backend(shape, backend):
    algebra = Algebra(backend != "tensor", FP32 if backend == "onednn" else None)
    matrix = np.float32(np.random.default_rng(0).normal(size=shape))
    result = np.array(orthogonalize(algebra.get_view(paddle.to_tensor(matrix)), algebra))
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    np.testing.assert_allclose(left.T @ result @ right.T, 0.92 * np.eye(12), atol=0.25)
