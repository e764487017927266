"""The cost of selecting and enforcing masks in the shipped model: `python benchmarks/masks.py`."""

import functools
import timeit
from collections.abc import Callable

import paddle
from contenders import WORKLOADS, create_paddle_vit

import paddle_vit as pv
from paddle_vit.pruning.pruner import apply_masks


def measure_seconds(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, number=1, repeat=5))


def main() -> None:
    pruner = pv.Pruner(pv.load().model)
    for pattern in ({}, {"globally": True}, {"bank_size": 32}, {"bank_size": 4}):
        seconds = measure_seconds(functools.partial(pruner.compute_masks, 0.5, **pattern))
        print(f"select {pattern}: {seconds:.2f} s")
    pruner.prune(0.5, 32)
    layers = pruner.layers.values()

    def enforce_masks() -> None:  # what the masks add to a step
        for layer in layers:
            paddle.multiply(layer.weight.detach(), layer.weight_mask)  # as the gradient's hook does
        apply_masks(pruner.model)

    cost, step = (
        measure_seconds(enforce_masks),
        measure_seconds(create_paddle_vit(WORKLOADS["tutorial"], bf16=True)[0]),
    )
    print(f"enforce: {cost * 1000:.1f} ms, {cost / step:.1%} of a step of 128 images")


if __name__ == "__main__":
    main()
