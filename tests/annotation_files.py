"""Small annotated datasets: 12 images in 3 classes, of which the last 3 are for evaluation."""

import os

from noise_files import PETS, write_noise_image

ALL, TRAINING, EVALUATION = range(12), range(9), range(9, 12)


def get_pet(index):
    return PETS[index % 3]


def write_lines(path, lines, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\r\n" for line in lines).encode(encoding))
    return path


def write_images(directory, indices=ALL, pattern="{index}.png"):
    for index in indices:
        write_noise_image(directory / pattern.format(index=index, pet=get_pet(index)))
    return directory


def write_rows(path, pattern, indices=ALL, header=None):
    """Write one row per index. `pattern` may use index, pet, label, one_hot and is_test."""
    rows = [
        pattern.format(
            index=index,
            pet=get_pet(index),
            label=index % 3,
            one_hot=",".join(str(int(index % 3 == label)) for label in range(3)),
            is_test=index in EVALUATION,
        )
        for index in indices
    ]
    return write_lines(path, [header, *rows] if header else rows)


def get_labels_by_file(data, split):
    return {os.path.basename(p): data.classes[k] for p, k in zip(split.images, split.labels)}


def assert_pets(data, split_name=None, classes=PETS):
    """Check every label and, if `split_name` is given, the published split."""
    expected = (
        [(data.train, TRAINING), (data.test, EVALUATION)] if split_name else [(data.train, ALL)]
    )
    for split, indices in expected:
        assert get_labels_by_file(data, split) == {f"{i}.png": classes[i % 3] for i in indices}
    assert data.split_name == (split_name or "held-out")
