import hashlib
import http.server
import json
import pickle
import shutil
import sys
import threading
import time
import types

import httpx2
import numpy as np
import pytest
from helpers import compute_reference_logits, create_random_checkpoint, create_random_pixels
from huggingface_hub import constants, hf_hub_download
from PIL import Image
from safetensors.numpy import load_file, save_file

import paddle_vit as pv
from paddle_vit.models import pretrained

TIMM_NAMES = {
    "cls_token": "cls_token",
    "pos_embedding": "pos_embed",
    "emb.": "patch_embed.proj.",
    "fc.0": "norm",
    "fc.1": "head",
    "encoder": "blocks",
    "layer1": "norm1",
    "layer2": "norm2",
    "msa.qkv": "attn.qkv",
    "msa.out": "attn.proj",
}
TRANSFORMERS_NAMES = {
    "cls_token": "vit.embeddings.cls_token",
    "pos_embedding": "vit.embeddings.position_embeddings",
    "emb.": "vit.embeddings.patch_embeddings.projection.",
    "fc.0": "vit.layernorm",
    "fc.1": "classifier",
    "layer1": "layernorm_before",
    "layer2": "layernorm_after",
}
KEY_NAMES = {
    "timm": TIMM_NAMES,
    "transformers": TRANSFORMERS_NAMES
    | {
        "encoder": "vit.encoder.layer",
        "msa.out": "attention.output.dense",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    },
    # What save_pretrained(save_original_format=False) writes.
    "transformers_5": TRANSFORMERS_NAMES | {"encoder": "vit.layers", "msa.out": "attention.o_proj"},
}
QKV_NAMES = {
    "transformers": [f"attention.attention.{name}" for name in ("query", "key", "value")],
    "transformers_5": [f"attention.{name}_proj" for name in "qkv"],
}
TIMM_CONFIG = {"architecture": "vit_tiny_patch4_8"}
TRANSFORMERS_CONFIG = {"model_type": "vit", "num_attention_heads": 3, "layer_norm_eps": 1e-12}
STATISTICS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
IMAGENET_MEAN = (0.485, 0.456, 0.406)
PIXELS = create_random_pixels(3)


def create_weights(embedding_scale=0.01, hidden=24, **changes):
    """Return weights with the tutorial's keys. Small embeddings make epsilon affect the logits."""
    weights = create_random_checkpoint(hidden=hidden, head=3, **changes).weights
    for key in ("cls_token", "pos_embedding", "emb.weight", "emb.bias"):
        weights[key] *= embedding_scale
    return weights


def convert_to_layout(weights, layout):
    tensors = {}
    for key, value in weights.items():
        value = value.T.reshape(-1, 3, 4, 4) if key == "emb.weight" else value
        value = value.T if value.ndim == 2 else value
        for name, published_name in KEY_NAMES[layout].items():
            key = key.replace(name, published_name)
        if "msa.qkv" in key:
            for name, projection in zip(QKV_NAMES[layout], np.split(value, 3)):
                tensors[key.replace("msa.qkv", name)] = projection
        else:
            tensors[key] = value
    return {key: np.ascontiguousarray(value) for key, value in tensors.items()}


def write_json(path, value):
    path.write_text(json.dumps(value))


def write_model(directory, layout, weights=None, config=None, extra_tensors=None, prefix=""):
    """Write a model directory in `layout`, and return its weights with the tutorial's keys."""
    weights = weights or create_weights()
    tensors = convert_to_layout(weights, layout) | (extra_tensors or {})
    directory.mkdir(exist_ok=True)
    save_file({prefix + key: t for key, t in tensors.items()}, directory / "model.safetensors")
    defaults = TIMM_CONFIG if layout == "timm" else TRANSFORMERS_CONFIG
    write_json(directory / "config.json", defaults | (config or {}))
    return weights


def assert_matches_reference(classifier, weights, epsilon, num_heads=3, scale=None):
    images = ((PIXELS / 255 - classifier.spec.mean) / classifier.spec.std).transpose(0, 3, 1, 2)
    scale = scale or (weights["cls_token"].size / num_heads) ** -0.5
    expected = compute_reference_logits(weights, images, num_heads, epsilon=epsilon, scale=scale)
    np.testing.assert_allclose(classifier.logits(PIXELS), expected, atol=1e-4)


@pytest.fixture
def logged_warnings(monkeypatch):
    messages = []
    monkeypatch.setattr("paddle_vit.progress.logger.warning", messages.append)
    return messages


# Weights


@pytest.mark.parametrize("embedding_scale", [1, 0.01, 0.0001])
@pytest.mark.parametrize(
    ("layout", "epsilon"), [("timm", 1e-6), ("transformers", 1e-12), ("transformers_5", 1e-12)]
)
def test_converted_weights_match_the_reference_logits(tmp_path, layout, epsilon, embedding_scale):
    weights = write_model(tmp_path, layout, create_weights(embedding_scale))
    classifier = pv.load(tmp_path / "model.safetensors")
    assert classifier.spec.mean == classifier.spec.std == (0.5, 0.5, 0.5)
    assert_matches_reference(classifier, weights, epsilon)
    assert pv.load(tmp_path, img_size=4).logits(PIXELS).shape == (3, 3)


@pytest.mark.parametrize("layout", ["timm", "transformers"])
def test_embeddings_of_a_trained_magnitude_get_the_same_residual_scale(tmp_path, layout):
    """As in google/vit-base-patch16-224, whose residual stream reaches 1,663 before scaling."""
    weights = create_weights(embedding_scale=1)
    weights["encoder.0.mlp.fc2.bias"][0] = 1663
    write_model(tmp_path, layout, weights)
    _, converted = pretrained.load_pretrained(str(tmp_path))
    for key in ("emb.weight", "cls_token", "encoder.0.msa.out.weight", "encoder.0.mlp.fc2.bias"):
        np.testing.assert_array_equal(converted[key], weights[key] * np.float32(10**0.5))
        assert np.abs(converted[key]).max() < np.finfo(np.float16).max


@pytest.mark.parametrize(
    ("model_args", "num_heads"),
    [
        ({"global_pool": "token", "img_size": [8, 8]}, 3),
        ({"num_heads": 2, "embed_dim": 24, "depth": 2, "mlp_ratio": 1, "patch_size": 4}, 2),
        ({"act_layer": "gelu", "init_values": None, "reg_tokens": 0, "drop_path_rate": 0.1}, 3),
    ],
)
def test_timm_model_args_are_applied(tmp_path, model_args, num_heads):
    weights = write_model(tmp_path, "timm", config={"model_args": model_args})
    assert_matches_reference(pv.load(tmp_path), weights, 1e-6, num_heads)


@pytest.mark.parametrize(
    ("architecture", "num_heads"),
    [("test_vit", 2), ("vit_base_patch16_224_miil", 12), ("vit_small_patch16_224.augreg_in21k", 6)],
)
def test_timm_architecture_gives_the_head_count(tmp_path, architecture, num_heads):
    write_model(tmp_path, "timm", config={"architecture": architecture})
    assert pv.load(tmp_path).spec.head == num_heads


@pytest.mark.parametrize("prefix", ["", "timm_model."])
def test_timm_wrapper_loads_as_the_timm_model(tmp_path, prefix):
    weights = write_model(tmp_path / "timm", "timm")
    write_model(tmp_path / "wrapper", "timm", config={"model_type": "timm_wrapper"}, prefix=prefix)
    classifier = pv.load(tmp_path / "wrapper")
    assert classifier.spec == pv.load(tmp_path / "timm").spec
    assert_matches_reference(classifier, weights, 1e-6)


def test_sharded_safetensors_are_merged(tmp_path):
    weights = write_model(tmp_path, "transformers")
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    shard_names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    weight_map = {key: shard_names[index % 2] for index, key in enumerate(tensors)}
    for name in shard_names:
        save_file({k: t for k, t in tensors.items() if weight_map[k] == name}, tmp_path / name)
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": weight_map})
    assert_matches_reference(pv.load(tmp_path), weights, 1e-12)
    (tmp_path / shard_names[1]).unlink()
    with pytest.raises(pv.UserError, match=f"{shard_names[1]} does not exist"):
        pv.load(tmp_path)
    write_json(tmp_path / "model.safetensors.index.json", {})
    with pytest.raises(pv.UserError, match="weight_map"):
        pv.load(tmp_path)


def test_a_backbone_returns_features_but_no_classes(tmp_path):
    weights = write_model(tmp_path, "timm")
    expected = pv.load(tmp_path).features(PIXELS)
    del weights["fc.1.weight"], weights["fc.1.bias"]
    write_model(tmp_path, "timm", weights)
    pv.load(tmp_path).save(tmp_path / "saved")
    for classifier in map(pv.load, (tmp_path, tmp_path / "saved")):
        np.testing.assert_allclose(classifier.features(PIXELS), expected, atol=1e-5)
        with pytest.raises(pv.UserError, match="no classes"):
            classifier.predict(PIXELS[0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "dinov2"}, "dinov2"),
        ({"model_type": "vit", "hidden_act": "relu"}, "hidden_act='relu'"),
        ({"architecture": "resnet18"}, "resnet18"),
        ({"model_type": "timm_wrapper", "architecture": "resnet18"}, "resnet18"),
        ({"global_pool": "avg"}, "global_pool='avg'"),
        ({"model_args": {"global_pool": "avg"}}, "global_pool='avg'"),
        ({"model_args": {"act_layer": "gelu_tanh"}}, "act_layer='gelu_tanh'"),
        ({"model_args": {"future_option": 1}}, "future_option=1"),
        ({"model_args": {"num_heads": 0}}, "head"),
        ({"problem_type": "multi_label_classification"}, "multi-label"),
        ({"input_size": [3, 4, 16]}, "not square"),
        ({"model_args": {"img_size": [4, 16]}}, "not square"),
        ({"size": {"height": 4, "width": 16}}, "not square"),
        ({"label_names": {"cat": "a cat", "dog": "a dog", "owl": "an owl"}}, "names"),
        ({"label_names": ["cat", "dog"]}, "names"),
        ({"mean": [0.5, 0.5]}, "does not match"),
        ({"interpolation": "area"}, "'area'"),
        ({"model_type": "vit", "resample": 9}, "filter 9"),
    ],
)
def test_an_unsupported_config_is_rejected_by_name(tmp_path, config, message):
    write_model(tmp_path, "timm", config=config)
    with pytest.raises(pv.UserError, match=message):
        pv.load(tmp_path)


def test_an_unexpected_tensor_is_rejected_by_name(tmp_path):
    write_model(tmp_path, "timm", extra_tensors={"blocks.0.ls1.gamma": np.ones(24, np.float32)})
    with pytest.raises(pv.UserError, match=r"ls1\.gamma"):
        pv.load(tmp_path)


def test_errors_name_a_truncated_file_and_a_missing_config(tmp_path):
    write_model(tmp_path, "timm")
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(pv.UserError, match="truncated"):
        pv.load(path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(pv.UserError, match=r"config\.json"):
        pv.load(path)


def test_a_pytorch_pickle_is_rejected_by_name(tmp_path):
    write_model(tmp_path, "timm")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(pv.UserError, match=r"pytorch_model\.bin.*safe_serialization=True"):
        pv.load(tmp_path)


# Preprocessing


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"do_normalize": False, "image_mean": [0.1, 0.2, 0.3]}, lambda x: x / 255),
        ({"do_rescale": False, "image_mean": 100, "image_std": 50}, lambda x: (x - 100) / 50),
        ({"do_rescale": False, "do_normalize": False}, lambda x: x),
        ({"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1}, lambda x: x / 127.5 - 1),
        ({"image_mean": 0, "image_std": [1, 2, 4]}, lambda x: x / 255 / [1, 2, 4]),
    ],
)
def test_normalization_follows_the_preprocessor_config(tmp_path, settings, formula):
    write_model(tmp_path, "transformers")
    write_json(tmp_path / "preprocessor_config.json", settings)
    classifier = pv.load(tmp_path)
    inputs = classifier.normalize(PIXELS).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(inputs, formula(PIXELS.astype(float)), atol=1e-4)
    assert classifier.spec.resize == "squash"


@pytest.mark.parametrize(
    ("processor_config", "expected_mean"),
    [({"image_processor": STATISTICS}, (0.1, 0.2, 0.3)), ({"processor_class": "X"}, (0.9,) * 3)],
)
def test_a_nested_image_processor_takes_precedence(tmp_path, processor_config, expected_mean):
    write_model(tmp_path, "transformers")
    write_json(tmp_path / "preprocessor_config.json", {"image_mean": 0.9})
    write_json(tmp_path / "processor_config.json", processor_config)
    assert pv.load(tmp_path).spec.mean == pytest.approx(expected_mean)


@pytest.mark.parametrize(
    ("layout", "settings", "expected_filter"),
    [
        ("transformers", {}, Image.Resampling.BILINEAR),
        ("transformers", {"resample": 0}, Image.Resampling.NEAREST),
        ("transformers", {"resample": 2}, Image.Resampling.BILINEAR),
        ("transformers", {"resample": 3}, Image.Resampling.BICUBIC),
        ("timm", {}, Image.Resampling.BICUBIC),
        ("timm", {"interpolation": "bilinear"}, Image.Resampling.BILINEAR),
    ],
)
def test_images_are_resized_with_the_configured_filter(tmp_path, layout, settings, expected_filter):
    write_model(tmp_path, layout, config={"pretrained_cfg": settings} if layout == "timm" else {})
    write_json(tmp_path / "preprocessor_config.json", settings)
    classifier, image = pv.load(tmp_path), Image.fromarray(create_random_pixels(1, size=20)[0])
    expected = classifier.logits(np.asarray(image.resize((8, 8), expected_filter))[None])
    np.testing.assert_allclose(classifier.logits([image]), expected, atol=1e-5)


@pytest.mark.parametrize("is_nested", [True, False])
@pytest.mark.parametrize("names", [["cat", "dog", "owl"], {"2": "owl", "0": "cat", "1": "dog"}])
def test_timm_statistics_and_label_names_are_read(tmp_path, is_nested, names):
    statistics = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
    config = {"pretrained_cfg": statistics} if is_nested else statistics
    write_model(tmp_path, "timm", config={**config, "label_names": names})
    spec = pv.load(tmp_path).spec
    np.testing.assert_allclose([spec.mean, spec.std], list(statistics.values()))
    assert (spec.classes, spec.resize) == (("cat", "dog", "owl"), "crop")


# PaddleClas


def convert_to_paddleclas(weights, has_qkv_bias=True):
    tensors = convert_to_layout(weights, "timm")
    return {
        key: tensor.T if tensor.ndim == 2 else tensor
        for key, tensor in tensors.items()
        if has_qkv_bias or not key.endswith("qkv.bias")
    }


def test_a_paddleclas_file_loads_with_the_reference_logits(tmp_path, logged_warnings):
    weights, path = create_weights(), tmp_path / "vit.pdparams"
    path.write_bytes(pickle.dumps(convert_to_paddleclas(weights), protocol=4))
    assert_matches_reference(pv.load(path, head=3), weights, 1e-6)
    (warning,) = logged_warnings
    assert "PaddleClas" in warning and "mean=(0.5, 0.5, 0.5)" in warning
    with pytest.raises(pv.UserError, match=r"PaddleClas.*head=N"):
        pv.load(path)


@pytest.mark.parametrize(
    ("name", "hidden", "depth", "num_heads", "mean", "resample"),
    [
        ("best_model", 192, 12, 3, IMAGENET_MEAN, "bicubic"),
        ("ViT_base_patch16_224_pretrained", 768, 12, 12, (0.5,) * 3, "bilinear"),
        ("DeiT_base_patch16_224_pretrained", 768, 12, 12, IMAGENET_MEAN, "bicubic"),
    ],
)
def test_paddleclas_variants_are_recognized(name, hidden, depth, num_heads, mean, resample):
    shapes = {
        key: [{24: hidden, 72: 3 * hidden}.get(size, size) for size in tensor.shape]
        for key, tensor in convert_to_paddleclas(
            create_weights(num_layers=depth, mlp_hidden=8)
        ).items()
    }
    state_dict = {key: np.ones(shape, np.float16) for key, shape in shapes.items()}
    spec, weights = pretrained.convert_paddleclas_weights(state_dict, None, f"{name}.pdparams")
    assert (spec.head, spec.mean, spec.resample) == (num_heads, mean, resample)
    assert weights["emb.weight"].dtype == np.float32


def test_paddleclas_vit_small_keeps_its_attention_scale_and_epsilon():
    """ViT_small_patch16_224 has qk_scale=768**-0.5 and epsilon=1e-5, as the tutorial's ViT does."""
    weights = create_weights(hidden=768, num_layers=8)
    state_dict = convert_to_paddleclas(weights, has_qkv_bias=False)
    spec, converted = pretrained.convert_paddleclas_weights(state_dict, None, "vit.pdparams")
    assert spec.head == 8
    for key, value in weights.items():
        np.testing.assert_array_equal(converted[key], 0 if key.endswith("qkv.bias") else value)


def test_a_distilled_paddleclas_model_is_rejected_by_name():
    state_dict = convert_to_paddleclas(create_weights()) | {"dist_token": np.zeros((1, 1, 24))}
    assert pretrained.is_paddleclas_vit(state_dict)
    assert not pretrained.is_paddleclas_vit(create_weights())
    with pytest.raises(pv.UserError, match="dist_token"):
        pretrained.convert_paddleclas_weights(state_dict, 3, "deit.pdparams")


# Hub downloads


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves /owner/name/resolve/REVISION/FILE from `server.root`/REVISION/FILE."""

    def do_GET(self):
        revision, file_name = self.path.split("/")[-2:]
        path, failure = self.server.root / revision / file_name, self.server.failures.get(file_name)
        self.server.requested_files.append(file_name)
        if failure == "disconnect":
            return
        if not failure and not path.exists():
            error_code = "EntryNotFound" if path.parent.exists() else "RevisionNotFound"
            failure = 404, None if self.server.is_mirror else error_code
        status, error_code = failure or (200, None)
        body = b"" if failure else path.read_bytes()
        self.send_response(status)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback hub with a transformers model on its main branch, and an empty client cache."""
    server = http.server.HTTPServer(("127.0.0.1", 0), HubHandler)
    server.root, server.failures, server.requested_files = tmp_path, {}, []
    server.is_mirror = False  # a mirror may omit the X-Error-Code header
    write_model(tmp_path / "main", "transformers")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    without_backoff = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", without_backoff)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("preprocessor_config.json", STATISTICS),
        ("processor_config.json", {"image_processor": STATISTICS}),
    ],
)
def test_the_processor_config_is_downloaded_and_cached(
    hub, monkeypatch, logged_warnings, is_mirror, file_name, content
):
    hub.is_mirror = is_mirror
    write_json(hub.root / "main" / file_name, content)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert pv.load("hf:owner/name").spec.mean == pytest.approx((0.1, 0.2, 0.3))
    assert logged_warnings == []


def test_a_cached_model_without_a_processor_config_loads_offline(hub, monkeypatch, logged_warnings):
    expected = pv.load("hf:owner/name").spec
    assert expected.mean == (0.5, 0.5, 0.5)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pv.load("hf:owner/name").spec == expected
    assert logged_warnings == []


def test_a_cached_model_loads_when_the_client_raises_a_proxy_error(hub, monkeypatch):
    def raise_proxy_error(*arguments, **keywords):
        raise httpx2.ProxyError("407 Proxy Authentication Required")

    expected = pv.load("hf:owner/name").spec
    monkeypatch.setattr("huggingface_hub.file_download.get_hf_file_metadata", raise_proxy_error)
    assert pv.load("hf:owner/name").spec == expected
    with pytest.raises(pv.UserError, match="ProxyError: 407"):
        pv.load("hf:owner/uncached")


def test_an_unverified_default_normalization_is_reported(hub, monkeypatch, logged_warnings):
    for file_name in ("config.json", "model.safetensors"):  # as transformers' AutoModel does
        hf_hub_download("owner/name", file_name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert pv.load("hf:owner/name").spec.mean == (0.5, 0.5, 0.5)
    (warning,) = logged_warnings
    assert "preprocessor_config.json" in warning and "HF_HUB_OFFLINE" in warning


@pytest.mark.parametrize("file_name", ["preprocessor_config.json", "processor_config.json"])
def test_a_failed_download_is_not_treated_as_a_missing_file(hub, file_name):
    """Otherwise the model would silently get the default normalization."""
    hub.failures[file_name] = "disconnect"
    with pytest.raises(pv.UserError, match=f"download {file_name}"):
        pv.load("hf:owner/name")


def test_a_revision_is_downloaded_and_cached(hub, monkeypatch):
    shutil.copytree(hub.root / "main", hub.root / "v2")
    write_json(hub.root / "v2" / "preprocessor_config.json", STATISTICS)
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert pv.load("hf:owner/name").spec.mean == (0.5, 0.5, 0.5)
        assert pv.load("hf:owner/name@v2").spec.mean == pytest.approx((0.1, 0.2, 0.3))


def test_an_unsupported_model_is_rejected_before_its_weights_are_downloaded(hub):
    write_model(hub.root / "main", "transformers", config={"model_type": "dinov2"})
    with pytest.raises(pv.UserError, match="dinov2"):
        pv.load("hf:owner/name")
    assert set(hub.requested_files) == {"config.json"}


@pytest.mark.parametrize(
    ("file_name", "failure", "message"),
    [
        ("config.json", (403, None), "HTTP 403.*HF_ENDPOINT"),
        ("config.json", (503, None), "HTTP 503.*HF_ENDPOINT"),
        ("config.json", (403, "GatedRepo"), "gated.*HF_TOKEN"),
        ("config.json", (401, "RepoNotFound"), "does not exist or is private.*HF_TOKEN"),
        ("config.json", (404, "RevisionNotFound"), "revision does not exist"),
        ("config.json", "disconnect", "Server disconnected.*HF_ENDPOINT"),
        ("model.safetensors", (404, "EntryNotFound"), "model.safetensors.*no such file"),
        ("model.safetensors", (404, None), "model.safetensors.*HTTP 404"),
    ],
)
def test_a_download_error_names_its_cause(hub, file_name, failure, message):
    hub.failures[file_name] = failure
    with pytest.raises(pv.UserError, match=message) as raised:
        pv.load("hf:owner/name")
    assert "\n" not in str(raised.value)


def test_a_refused_connection_is_named(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(pv.UserError, match=r"ConnectError.*HF_ENDPOINT"):
        pv.load("hf:owner/name")


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(pv.UserError, match="HF_HUB_OFFLINE"):
        pv.load("hf:owner/name")


def test_an_unwritable_cache_is_not_reported_as_a_network_error(hub):
    (hub.root / "cache").touch()
    with pytest.raises(pv.UserError, match="HF_HOME") as raised:
        pv.load("hf:owner/name")
    assert "HF_ENDPOINT" not in str(raised.value)


@pytest.mark.parametrize("source", ["hf:", "hf:a/b/c", "hf:owner/name@"])
def test_a_malformed_hub_name_is_rejected(hub, source):
    with pytest.raises(pv.UserError, match="expected hf:OWNER/NAME"):
        pv.load(source)


def test_a_missing_client_library_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(pv.UserError, match="pip install -U huggingface_hub"):
        pv.load("hf:owner/name")
