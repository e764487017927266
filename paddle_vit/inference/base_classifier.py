"""Prediction and evaluation, shared by Paddle models and ONNX files. Imports no Paddle."""

import abc
import dataclasses
import html
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from paddle_vit.data.dataset import Data
from paddle_vit.data.image_io import ImageLike, normalize_images, read_image
from paddle_vit.data.provenance import TrainingProvenance, get_evaluation_split
from paddle_vit.data.split import Split
from paddle_vit.errors import ImageError, NothingToScoreError, UserError
from paddle_vit.inference.calibration import Calibration
from paddle_vit.inference.inputs import (
    ImageSources,
    create_blank_batch,
    create_tensor_input_error,
    is_single_image,
    iterate_batches,
    iterate_split_batches,
    load_batch,
    read_images,
)
from paddle_vit.inference.metrics import Evaluation
from paddle_vit.inference.ood import OodDetector
from paddle_vit.inference.predictions import Prediction
from paddle_vit.models.spec import ModelSpec
from paddle_vit.progress import iterate_chunks

_FEATURE_BATCH_SIZE = 128


@dataclasses.dataclass
class ModelRecord:
    """A model's spec, lineage and training images. A classifier and its model share one record."""

    spec: ModelSpec
    origin: dict[str, Any]
    provenance: TrainingProvenance


def check_logit_shape(logits: np.ndarray, spec: ModelSpec) -> None:
    if spec.classes and logits.shape[1:] != (len(spec.classes),):
        raise UserError(
            f"the model returns logits of shape {list(logits.shape[1:])} per image; "
            f"expected [{len(spec.classes)}] for its {len(spec.classes)} class names"
        )


class BaseClassifier(abc.ABC):
    """Class names and preprocessing around a forward pass that a subclass implements."""

    _record: ModelRecord
    threads: int
    ood_detector: OodDetector | None
    calibration: Calibration

    @property
    def spec(self) -> ModelSpec:
        """The architecture, class names and preprocessing."""
        return self._record.spec

    @spec.setter
    def spec(self, spec: ModelSpec) -> None:
        self._record.spec = spec

    @property
    def origin(self) -> dict[str, Any]:
        """The lineage of the weights: recipe, dataset and initial weights."""
        return self._record.origin

    @origin.setter
    def origin(self, origin: dict[str, Any]) -> None:
        self._record.origin = origin

    @property
    def provenance(self) -> TrainingProvenance:
        """The images that the weights were trained on."""
        return self._record.provenance

    @provenance.setter
    def provenance(self, provenance: TrainingProvenance) -> None:
        self._record.provenance = provenance

    @property
    def classes(self) -> tuple[str, ...]:
        """Class names in logit order."""
        return self.spec.classes

    def predict(self, images: ImageSources, top: int = 5) -> Any:
        """Classify one image or several.

        Args:
            images: A file, directory, PIL image, uint8 array [H, W, C] or [N, H, W, C], or an
                iterable of these. If `spec.takes_tensors`, float [C, H, W] or [N, C, H, W].
            top: Number of classes in each prediction.

        Returns:
            A `Prediction` for a single image, otherwise a list. An unreadable image emits a
            warning, and its prediction has `error` set.

        Raises:
            UserError: If no image is readable, `top` < 1, or the model has no classes.
        """
        predictions = list(self._iterate_predictions(images, top, low_latency=False))
        errors = [prediction.error for prediction in predictions if prediction.error]
        if errors and len(errors) == len(predictions):
            raise ImageError(errors[0])
        for error in errors:
            warnings.warn(error, stacklevel=2)
        return predictions[0] if is_single_image(images) else predictions

    def stream(self, images: ImageSources, top: int = 5) -> Iterator[Prediction]:
        """Classify images lazily, in constant memory.

        Lists, arrays and directories are classified in batches. Each item of a generator or other
        lazy source is classified before the next is requested; an item may itself be a batch.

        Args:
            images: Any input of `predict`.
            top: Number of classes in each prediction.

        Yields:
            One `Prediction` per image, in order. That of an unreadable image has `error` set.

        Raises:
            UserError: If `top` < 1 or the model has no classes.
        """
        yield from self._iterate_predictions(images, top, low_latency=True)

    def logits(self, images: ImageSources) -> np.ndarray:
        """Compute the class scores before the softmax.

        Args:
            images: Any input of `predict`.

        Returns:
            float32 [N, classes].

        Raises:
            UserError: If an image is unreadable or the model has no classes.
        """
        self._require_classes()
        return self._run_images(images, with_features=False)[0]

    def features(self, images: ImageSources) -> np.ndarray:
        """Compute the input of the classifier head, for similarity search and clustering.

        Args:
            images: Any input of `predict`.

        Returns:
            float32 [N, features].

        Raises:
            UserError: If an image is unreadable or the model has no linear classifier head.
        """
        return self._run_images(images, with_features=True)[0]

    def pixels(self, image: ImageLike) -> np.ndarray:
        """Decode and resize an image as `predict` does.

        Args:
            image: A file, PIL image or uint8 array.

        Returns:
            uint8 [img_size, img_size, channels].

        Raises:
            UserError: If `image` is unreadable or the model takes float tensors.
        """
        if self.spec.takes_tensors:
            raise create_tensor_input_error(self.spec)
        return read_image(image, self.spec.rule)

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Standardize pixels with the model's mean and standard deviation.

        Args:
            pixels: uint8 [N, H, W, C].

        Returns:
            The model's input, float32 [N, C, H, W].
        """
        return normalize_images(pixels, self.spec.mean, self.spec.std)

    def evaluate(
        self, data: Data, limit: int | None = None, *, include_seen: bool = False
    ) -> Evaluation:
        """Evaluate on the test images that the model was not trained on.

        Args:
            data: The dataset. Its classes are matched to the model's by name.
            limit: Maximum number of images, applied after training images are excluded.
            include_seen: Also evaluate images that the model was trained on.

        Returns:
            The metrics and the per-image predictions.

        Raises:
            NothingToScoreError: If the model was trained on every test image.
            UserError: If `data` has no test images, or a class that the model lacks.
        """
        self._require_classes()
        if not len(data.test):
            raise UserError(f"{data.name} has no test images")
        candidates = data.test if include_seen else get_evaluation_split(data, self.provenance)
        included = candidates if include_seen else self.exclude_training_images(candidates)
        if not len(included):
            raise NothingToScoreError(
                f"the model was trained on all {len(candidates):,} evaluation images in "
                f"{data.name}. To evaluate them anyway, pass --include-seen (include_seen=True)"
            )
        split = included.limited(limit)
        labels = self.map_labels(data, split)
        evaluation = self.evaluate_split(
            split if labels is split.labels else split.with_labels(labels)
        )
        excluded_count = len(candidates) - len(included)
        return dataclasses.replace(evaluation, left_out=excluded_count, split_name=data.split_name)

    def evaluate_split(self, split: Split) -> Evaluation:
        """Evaluate every image of `split`, whose labels must be the model's class indices.

        Args:
            split: Images whose labels are the model's class indices. None is excluded.

        Returns:
            The metrics and the prediction for each image.
        """
        batches = iterate_split_batches(split, self.spec, self.threads)
        logits = (self._run_batch(batch, with_features=False)[0] for batch in batches)
        return Evaluation.from_logits(logits, self.classes, split)

    def map_labels(self, data: Data, split: Split) -> np.ndarray:
        """Convert the labels of `split` to the model's class indices, matching classes by name.

        Args:
            data: The dataset that names the classes.
            split: A split of `data`.

        Returns:
            int64 [N].

        Raises:
            UserError: If `data` has a class that the model lacks.
        """
        indices = {name: index for index, name in enumerate(self.classes)}
        # A bare state dict has the placeholder names "0", "1", ..., which match by position.
        is_unnamed = not self.origin and self.classes == tuple(map(str, range(len(data.classes))))
        unknown = [name for name in data.classes if name not in indices]
        if data.classes == self.classes or (is_unnamed and unknown):
            return split.labels
        if unknown:
            names = ", ".join(map(repr, unknown[:5])) + (", ..." if len(unknown) > 5 else "")
            raise UserError(f"{data.name} has classes that the model does not know: {names}")
        return np.array([indices[name] for name in data.classes])[split.labels]

    def exclude_training_images(self, split: Split) -> Split:
        """Return `split` without the images that the model was trained on.

        Args:
            split: The images to compare with the model's provenance.

        Returns:
            The remaining images.
        """
        is_trained = self.provenance.contains(split, self.threads)
        return split.take(np.flatnonzero(~is_trained)) if is_trained.any() else split

    def extract_features(
        self, split: Split, indices: np.ndarray | None = None, bf16: bool = False
    ) -> np.ndarray:
        """Return the features of `split`, float32 [N, F], with a progress bar.

        With `indices`, only those images are read, from the split's cache of decoded images.
        Without, each batch is decoded and released.

        Args:
            split: The images.
            indices: The images to read, or None for all.
            bf16: Use bfloat16 matrix products if the CPU has them.
        """
        rows, features = np.arange(len(split)) if indices is None else indices, []
        for chunk in iterate_chunks("features", len(rows), _FEATURE_BATCH_SIZE):
            source, selected = split, rows[chunk]
            if indices is None:
                source, selected = split.take(selected), np.arange(len(selected))
            batch = load_batch(source, selected, self.spec, self.threads)
            features.append(self._run_batch(batch, with_features=True, bf16=bf16)[0])
        return np.concatenate(features)

    @abc.abstractmethod
    def _forward(self, batch: np.ndarray, with_features: bool, bf16: bool) -> list[np.ndarray]:
        """Return [logits] for `batch`, or [features, logits] if `with_features`."""

    def _run_batch(
        self, batch: np.ndarray, with_features: bool, bf16: bool = False
    ) -> list[np.ndarray]:
        """Call `_forward` and validate the logits."""
        outputs = self._forward(batch, with_features, bf16)
        check_logit_shape(outputs[-1], self.spec)
        if not np.isfinite(outputs[-1]).all():
            raise UserError("the model returns NaN or infinite logits; check its weights")
        return outputs

    def _run_images(self, images: ImageSources, with_features: bool) -> list[np.ndarray]:
        batches = iterate_batches(images, self.spec, self.threads)
        batch_outputs = [self._run_batch(batch, with_features) for batch in batches]
        if not batch_outputs:  # a blank image provides the shapes of the empty outputs
            outputs = self._run_batch(create_blank_batch(self.spec), with_features)
            return [output[:0] for output in outputs]
        return [np.concatenate(outputs) for outputs in zip(*batch_outputs)]

    def _iterate_predictions(
        self, images: ImageSources, top: int, low_latency: bool
    ) -> Iterator[Prediction]:
        self._require_classes()
        if top < 1:
            raise UserError(f"top must be at least 1, not {top}")
        for batch in read_images(images, self.spec, self.threads, low_latency):
            readable = [image for _, image, _ in batch if isinstance(image, np.ndarray)]
            outputs = self._iterate_outputs(readable)
            for path, image, frame_count in batch:
                if isinstance(image, ImageError):
                    yield Prediction(path, [], [], error=str(image))
                    continue
                logits, is_outlier = next(outputs)
                pixels = None if self.spec.takes_tensors else image
                yield Prediction.from_logits(
                    path, logits, self.classes, top, pixels, is_outlier, frame_count
                )

    def _iterate_outputs(self, images: list[np.ndarray]) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield each image's logits and OOD flag. The model runs at the first `next`."""
        detector = self.ood_detector
        *features, logits = self._run_batch(np.stack(images), with_features=detector is not None)
        outliers = detector.detect_outliers(*features) if detector else np.zeros(len(logits), bool)
        yield from zip(logits, outliers.tolist())

    def _require_classes(self) -> None:
        if not self.classes:
            raise UserError(
                "this model is a backbone and has no classes: fine-tune it with --init, "
                "or call features()"
            )

    def _repr_html_(self) -> str:
        names = html.escape(", ".join(self.classes[:1000]))
        summary = f"<summary>{html.escape(repr(self)[1:-1])}</summary>"
        return f'<details class="tex2jax_ignore mathjax_ignore">{summary}{names}</details>'
