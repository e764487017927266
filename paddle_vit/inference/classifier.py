"""A Paddle model together with its class names and preprocessing."""

import copy
import weakref
from typing import Any, Self

import numpy as np
from paddle import nn

from paddle_vit.data.image_io import ImageLike
from paddle_vit.data.provenance import TrainingProvenance
from paddle_vit.fileio import PathLike
from paddle_vit.inference.base_classifier import BaseClassifier, ModelRecord
from paddle_vit.inference.calibration import Calibration
from paddle_vit.inference.checkpoint import Checkpoint, round_to_packed_precision, save_checkpoint
from paddle_vit.inference.inputs import iterate_batches
from paddle_vit.inference.ood import OodDetector
from paddle_vit.inference.reference_output import compute_reference_output
from paddle_vit.models.builder import build_lazy_model, derive_spec, get_weights, set_weights
from paddle_vit.models.introspection import get_classifier_head
from paddle_vit.models.saliency import compute_saliency
from paddle_vit.models.spec import CUSTOM, ModelSpec
from paddle_vit.progress import logger
from paddle_vit.pruning.pruner import Pruner, get_masks
from paddle_vit.runtime.device import get_input_dtype, get_model_place, use_device
from paddle_vit.runtime.engine import collect_layer_inputs
from paddle_vit.runtime.locking import lock_model
from paddle_vit.runtime.replica import borrow_model
from paddle_vit.threads import get_thread_count

# Not an attribute of the layer, so that `copy.deepcopy(model)` does not duplicate the record.
_MODEL_RECORDS: weakref.WeakKeyDictionary[nn.Layer, ModelRecord] = weakref.WeakKeyDictionary()


def get_model_record(model: nn.Layer) -> ModelRecord | None:
    """Return the record that `model` shares with its most recently constructed classifier."""
    return _MODEL_RECORDS.get(model)


class Classifier(BaseClassifier):
    """Predicts and evaluates with a Paddle model. Its methods may be called from any thread.

    Args:
        model: Maps normalized images [N, C, H, W] to logits [N, classes]. It is not copied, so
            later changes to it take effect.
        spec: The architecture, class names and preprocessing.
        origin: The lineage of the weights, stored with them.
        threads: Number of CPU threads; by default, one per available core.
        provenance: The images that the weights were trained on, which `evaluate` excludes.
        ood_detector: Sets `Prediction.unfamiliar`.
    """

    def __init__(
        self,
        model: nn.Layer,
        spec: ModelSpec,
        origin: dict[str, Any] | None = None,
        threads: int | None = None,
        provenance: TrainingProvenance | None = None,
        ood_detector: OodDetector | None = None,
    ) -> None:
        self.model = model
        self.threads = get_thread_count(threads)
        self.ood_detector, self.calibration = ood_detector, Calibration()
        self._record = ModelRecord(spec, origin or {}, provenance or TrainingProvenance())
        _MODEL_RECORDS[model] = self._record

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, threads: int | None = None, model: nn.Layer | None = None
    ) -> Self:
        """Load `checkpoint` into `model`, or by default into the model that its spec describes."""
        model = build_lazy_model(checkpoint.spec) if model is None else model
        set_weights(model, checkpoint.weights)
        model.eval()
        if checkpoint.masks:
            Pruner(model).set_masks(checkpoint.masks)
        spec, origin, provenance = checkpoint.spec, checkpoint.origin, checkpoint.provenance
        classifier = cls(model, spec, origin, threads, provenance, checkpoint.ood_detector)
        classifier.calibration = checkpoint.calibration
        return classifier

    def to_checkpoint(self) -> Checkpoint:
        """Return the model's current weights, masks and metadata."""
        with lock_model(self.model):
            spec = derive_spec(self.spec, self.model)  # the model may have been modified
            weights, masks = get_weights(self.model), get_masks(self.model)
        metadata = self.origin, self.provenance, self.ood_detector
        return Checkpoint(spec, weights, masks, *metadata, calibration=self.calibration)

    def save(self, path: PathLike, packed: bool = False) -> None:
        """Write the weights and metadata to one file, atomically.

        Args:
            path: The output file.
            packed: Store float16 values and omit pruned weights. Only `pv.load` reads this format.

        Raises:
            UserError: If `path` exists and is not a weights file that this package wrote, or the
                number of logits differs from the number of classes.
        """
        checkpoint, model = self.to_checkpoint(), self.model
        with use_device(self.device), lock_model(self.model):
            if packed:  # the reference output must come from the rounded weights
                model = self.copy().model
                set_weights(model, round_to_packed_precision(checkpoint))
            checkpoint.reference_output = compute_reference_output(model, checkpoint.spec)
        save_checkpoint(path, checkpoint, packed)
        if checkpoint.spec.model == CUSTOM and self.spec.model != CUSTOM:
            logger.info(f"the model was modified, so load {path} with pv.load(path, model=...)")

    def copy(self) -> "Classifier":
        """Return a classifier with an independent copy of the model and its masks."""
        with lock_model(self.model):
            classifier = self.with_model(copy.deepcopy(self.model), self.spec)
        classifier.ood_detector, classifier.calibration = self.ood_detector, self.calibration
        return classifier

    def with_model(self, model: nn.Layer, spec: ModelSpec) -> "Classifier":
        """Wrap a model derived from this one, copying the lineage and the training provenance.

        Args:
            model: A model that was derived from this one.
            spec: Its architecture, classes and preprocessing.
        """
        if model is not self.model:
            return Classifier(model, spec, dict(self.origin), self.threads, self.provenance)
        # A second view of the same model gets a private record, so changes to it do not propagate.
        view = copy.copy(self)
        view._record = ModelRecord(spec, dict(self.origin), self.provenance)
        view.ood_detector, view.calibration = None, Calibration()
        return view

    def attention(self, image: ImageLike) -> np.ndarray:
        """Compute a ViT's saliency map for the class that it predicts.

        Args:
            image: A single input of `predict`.

        Returns:
            The relevance of each patch, [patch, patch], summing to 1.

        Raises:
            UserError: If `image` is unreadable, or the model has no attention or no classes.
        """
        self._require_classes()
        batch = next(iterate_batches([image], self.spec, self.threads))
        batch = batch if self.spec.takes_tensors else self.normalize(batch)
        inputs = batch[0].astype(get_input_dtype(self.model))
        with use_device(self.device), borrow_model(self.model) as (model, cleanup):
            return compute_saliency(model, inputs, cleanup)

    @property
    def device(self) -> str:
        """The device of the model's parameters: "cpu" or "gpu:N"."""
        place = get_model_place(self.model)
        return "cpu" if place.is_cpu_place() else f"gpu:{place.gpu_device_id()}"

    def _forward(self, batch: np.ndarray, with_features: bool, bf16: bool) -> list[np.ndarray]:
        preprocess = self.normalize if batch.dtype == np.uint8 else None
        layers = [get_classifier_head(self.model)] if with_features else []
        with use_device(self.device):
            arrays = collect_layer_inputs(layers, self.model, batch, self.threads, preprocess, bf16)
        return [array.astype(np.float32, copy=False) for array in arrays]

    def __repr__(self) -> str:
        spec = self.spec
        parameter_count = sum(int(p.size) for p in self.model.parameters() if not p.stop_gradient)
        return (
            f"<Classifier: {type(self.model).__name__} with {parameter_count:,} parameters, "
            f"{spec.img_size}x{spec.img_size}x{spec.channels} images, {len(spec.classes)} classes>"
        )
