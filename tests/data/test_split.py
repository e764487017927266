import numpy as np
import paddle
import pytest
from helpers import create_random_pixels
from PIL import Image

import paddle_vit as pv
from paddle_vit.data.image_io import ImageRule
from paddle_vit.data.provenance import TrainingProvenance

PIXELS = create_random_pixels(10)


class CountingDataset(paddle.io.Dataset):
    def __init__(self, convert, indices=range(10), label=int):
        self.convert, self.indices, self.label, self.reads = convert, indices, label, 0

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        self.reads += 1
        return self.convert(PIXELS[self.indices[index]]), self.label(self.indices[index] % 2)


def convert_to_tensor(pixels):
    return paddle.to_tensor(pixels.transpose(2, 0, 1) / 255)


@pytest.mark.parametrize(
    ("convert", "label"),
    [
        (np.array, int),
        (Image.fromarray, lambda k: np.uint8([k])),
        (paddle.to_tensor, paddle.to_tensor),
    ],
)
def test_image_datasets_match_arrays(convert, label):
    source, arrays = CountingDataset(convert, label=label), pv.Split(PIXELS, np.arange(10) % 2)
    data = pv.Data(source, arrays, "ab")
    reads = source.reads
    assert data.train.source is source and not data.train.are_tensors and not data.train.are_files
    np.testing.assert_array_equal(data.train.labels, arrays.labels)
    np.testing.assert_array_equal(
        data.train.load_pixels(ImageRule(4)), arrays.load_pixels(ImageRule(4))
    )
    assert TrainingProvenance().add_dataset(data).contains(arrays).all() and source.reads == reads


def test_tensors_are_read_on_every_use_and_recognized():
    data = pv.Data(
        CountingDataset(convert_to_tensor, range(6)),
        CountingDataset(convert_to_tensor, range(4, 10)),
        "ab",
    )
    subset = data.train.take(np.array([5, 2]))
    reads, tensors = subset.source.reads, subset.load_tensors([1, 0])
    assert subset.are_tensors and tensors.dtype == np.float32 and subset.source.reads == reads + 2
    np.testing.assert_allclose(tensors * 255, PIXELS[[2, 5]].transpose(0, 3, 1, 2), atol=1e-3)
    assert (
        TrainingProvenance().add_dataset(data).contains(data.test).tolist()
        == [True] * 2 + [False] * 4
    )


def test_random_transforms_are_reported_as_unrecognizable():
    source = CountingDataset(
        lambda pixels: convert_to_tensor(pixels) + np.random.default_rng().random()
    )
    data = pv.Data(source, CountingDataset(convert_to_tensor), "ab")
    assert "cannot recognize" in data.describe() and not TrainingProvenance().add_dataset(data)
    same = pv.Data(source, source, "ab")
    assert TrainingProvenance().add_dataset(same).contains(same.test).all()


def test_dataset_exceptions_propagate():
    with pytest.raises(ZeroDivisionError):
        pv.Data(CountingDataset(lambda pixels: 1 / 0), [], "ab")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (CountingDataset(np.float32), r"float32 \[8, 8, 3\].*channels, height, width"),
        (CountingDataset(lambda pixels: pixels.transpose(2, 0, 1)), "channel-first"),
        (CountingDataset(np.array, label=float), "one integer label"),
        ([(np.zeros((3, 8, 8)), 0), (np.zeros((3, 9, 9)), 1)], "item 1 .* like the first"),
        (list(PIXELS), "not an .* pair"),
        (iter([]), "must have a length"),
    ],
)
def test_invalid_items_are_rejected(source, cause):
    with pytest.raises(pv.UserError, match=cause):
        pv.Data(source, [], "ab")


def test_grayscale_items_have_the_channels_of_grayscale_files(tmp_path):
    items = CountingDataset(lambda pixels: Image.fromarray(pixels).convert("L"))
    paths = [str(tmp_path / f"{index}.png") for index in range(len(items))]
    for index, path in enumerate(paths):
        items[index][0].save(path)
    files = pv.Split(paths, np.arange(10) % 2)
    assert pv.Data(items, items, "ab").channels == pv.Data(files, files, "ab").channels == 3
