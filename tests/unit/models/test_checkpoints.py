"""A checkpoint either loads completely or raises, and never executes code."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import SegformerConfig, SegformerForSemanticSegmentation

import gmb
from gmb.errors import ModelError
from gmb.models.converters.mmseg import _unpickle
from gmb.models.metadata import ModelCard
from gmb.models.registry import ARCHITECTURES
from tests.support.architectures import mark_if_downloaded


def rewrite_checkpoint(path, change_tensors=lambda tensors: None, **header):
    with safe_open(path, "pt") as file:
        header = file.metadata() | header
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change_tensors(tensors)
    save_file(tensors, path.with_name("changed.safetensors"), header)
    return path.with_name("changed.safetensors")


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "b0.safetensors"
    model = gmb.build_model("gmbformer-b0", ["sol", "树"])
    gmb.save_model(model, path)
    return model, path


@pytest.fixture
def hub_model(tmp_path):
    config = SegformerConfig(
        hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=24, id2label={0: "roof", 1: "lawn", 2: "pond"}
    )
    torch.manual_seed(0)
    model = SegformerForSemanticSegmentation(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "hub")
    (tmp_path / "hub/preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3})
    )
    return model, tmp_path / "hub"


def test_importing_gmb_does_not_load_torch():
    subprocess.run([sys.executable, "-c", "import gmb, sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [mark_if_downloaded(name) for name in ARCHITECTURES])
def test_logits_have_the_input_size(name):
    with torch.device("cpu" if "mask2former" in name or "dino" in name else "meta"):  # these need real tensors
        model = gmb.build_model(name, classes=4)
        assert model(torch.zeros(1, model.card.architecture.input_channel_count, 70, 100)).shape == (1, 4, 70, 100)


def test_checkpoint_round_trip_preserves_logits(saved_model):
    model, path = saved_model
    loaded = gmb.load_model(path)
    images = torch.randn(1, 3, 64, 64)
    assert loaded.card.classes == ("sol", "树")
    assert not loaded.training
    assert torch.equal(loaded(images), model(images))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("memory.bank"), r"missing tensors \(memory.bank\)"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), r"surplus tensors \(extra\)"),
        (lambda tensors: tensors.update({"memory.gate": torch.ones(2)}), r"wrong shape \(memory.gate\)"),
        (lambda tensors: tensors["memory.gate"].fill_(torch.nan), r"NaN or infinity \(memory.gate\)"),
    ],
)
def test_error_names_mismatched_tensors(saved_model, change, message):
    with pytest.raises(ModelError, match=message):
        gmb.load_model(rewrite_checkpoint(saved_model[1], change))


@pytest.mark.parametrize(
    "origin",
    [
        {},
        {"imported from": "MMSegmentation checkpoint a.pth", "steps": "unknown"},
        {"data": "city", "training images": ["0a"], "recipe": {"pool": None}, "step": 0, "val mIoU": 84.22},
        {"step": 5, "key of a later version": {"values": [1, None]}, "empty": None},
    ],
)
def test_origin_json_round_trips_with_unknown_keys(saved_model, origin):
    stored = saved_model[0].card.model_dump(mode="json") | {"origin": origin}
    card = ModelCard.model_validate_json(json.dumps(stored))
    assert list(json.loads(card.model_dump_json())["origin"].items()) == list(origin.items())


def test_newer_format_version_requests_upgrade(saved_model):
    with pytest.raises(ModelError, match=r"format 2.*Upgrade"):
        gmb.load_model(rewrite_checkpoint(saved_model[1], gmb_format="2"))


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@pytest.mark.parametrize("length", [0, 5, 3000])
def test_error_names_truncated_file(saved_model, tmp_path, suffix, length):
    torch.save({"weights": torch.ones(9000)}, tmp_path / "complete.pth")
    path = tmp_path / f"truncated{suffix}"
    path.write_bytes((tmp_path / "complete.pth" if suffix == ".pth" else saved_model[1]).read_bytes()[:length])
    with pytest.raises(ModelError, match=f"truncated{suffix}"):
        gmb.load_model(path)


def test_pickle_with_callable_is_rejected(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"meta": {"cfg": ""}, "state_dict": {}, "more": Payload()}, tmp_path / "bad.pth")
    with pytest.raises(ModelError, match="mkdir"):
        gmb.load_model(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def mmseg_checkpoint(reference):
    checkpoint = _unpickle(reference / "gmbformer_tiny.pth")
    return {
        "meta": {key: checkpoint["meta"][key] for key in ("cfg", "dataset_meta")},
        "state_dict": checkpoint["state_dict"],
    }


def test_mmseg_config_is_not_executed(mmseg_checkpoint, tmp_path):
    mmseg_checkpoint["meta"]["cfg"] += f"\nimport os\ndirectory = os.mkdir({str(tmp_path / 'ran')!r})\n"
    torch.save(mmseg_checkpoint, tmp_path / "a.pth")
    assert gmb.load_model(tmp_path / "a.pth").card.architecture.memory.slots == 16
    assert not (tmp_path / "ran").exists()


def test_error_names_tensor_missing_from_mmseg_checkpoint(mmseg_checkpoint, tmp_path):
    del mmseg_checkpoint["state_dict"]["decode_head.gmb.q_proj.weight"]
    torch.save(mmseg_checkpoint, tmp_path / "a.pth")
    with pytest.raises(ModelError, match=r"missing.*(q_proj|query)"):
        gmb.load_model(tmp_path / "a.pth")


@torch.no_grad()
def test_transformers_model_keeps_decoder_labels_and_normalization(hub_model):
    source_model = hub_model[0]
    loaded = gmb.load_model(hub_model[1])
    pixels = torch.randint(256, (1, 64, 96, 3), dtype=torch.uint8)
    expected = source_model((pixels.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).logits
    assert loaded.card.classes == ("roof", "lawn", "pond")
    torch.testing.assert_close(loaded.forward_inference(loaded.normalize_pixels(pixels)), expected, atol=1e-4, rtol=0)


def test_hub_url_is_downloaded_but_missing_path_is_not(hub_model, monkeypatch):
    requested = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: requested.append(name) or hub_model[1])
    assert gmb.load_model("hf://city/segformer").card.classes == ("roof", "lawn", "pond")
    with pytest.raises(ModelError, match="no model"):
        gmb.load_model("private/model.pth")
    assert requested == ["city/segformer"]


def test_transformers_model_without_decoder_is_rejected(hub_model, tmp_path):
    hub_model[0].segformer.save_pretrained(tmp_path / "encoder")
    with pytest.raises(ModelError, match=r"missing tensors .*decode_head"):
        gmb.load_model(tmp_path / "encoder")
