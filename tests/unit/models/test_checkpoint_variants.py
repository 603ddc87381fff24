"""Saving checkpoints safely, and loading those that wrappers or sigmoid heads have changed."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import SegformerConfig, SegformerForSemanticSegmentation

import gmb
from gmb.errors import ModelError, OutputError
from gmb.models.converters.mmseg import _unpickle
from gmb.models.hub import compute_model_digest, list_model_files

IMAGES = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    return gmb.build_model("unet-small")


def test_save_model_does_not_overwrite_by_default(model, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"earlier")
    with pytest.raises(OutputError, match="already exists"):
        gmb.save_model(model, path)
    assert path.read_bytes() == b"earlier"
    gmb.save_model(model, path, overwrite=True)
    assert gmb.load_model(path).card == model.card


def test_save_model_expands_home_directory(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    gmb.save_model(model, "~/model.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("name", ["model.onnx", "model.pth", "model.PT", "model.ckpt", "model.tif"])
def test_save_model_rejects_extension_of_another_format(model, tmp_path, name):
    with pytest.raises(OutputError, match=r"model\.safetensors"):
        gmb.save_model(model, tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_checkpoint_loads_under_any_extension(model, tmp_path):
    gmb.save_model(model, tmp_path / "model")
    assert gmb.load_model((tmp_path / "model").rename(tmp_path / "model.pth")).card == model.card


@pytest.mark.slow
def test_compiled_model_is_saved_without_prefix(model, tmp_path):
    gmb.save_model(torch.compile(model, backend="eager"), tmp_path / "model.safetensors")
    assert [name for name in load_file(tmp_path / "model.safetensors") if "_orig_mod" in name] == []
    assert gmb.load_model(tmp_path / "model.safetensors").card == model.card


def save_mmsegmentation(path, config, tensors, class_names=None):
    torch.save({"meta": {"cfg": config, "dataset_meta": {"classes": class_names}}, "state_dict": tensors}, path)
    return path


@pytest.fixture(scope="module")
def mmseg_checkpoint(reference):
    """The config, the tensors and the logits of an MMSegmentation checkpoint."""
    checkpoint = _unpickle(reference / "segformer_tiny.pth")
    logits = gmb.load_model(reference / "segformer_tiny.pth")(IMAGES).detach()
    return checkpoint["meta"]["cfg"], dict(checkpoint["state_dict"]), logits


@pytest.mark.parametrize(
    "template",
    ["_orig_mod.{}.{}", "module._orig_mod.{}.{}", "_orig_mod.module.{}.{}", "{}._orig_mod.{}"],
)
def test_wrapper_prefixes_give_same_logits(mmseg_checkpoint, tmp_path, template):
    config, tensors, expected = mmseg_checkpoint
    renamed = {template.format(*name.split(".", 1)): tensor for name, tensor in tensors.items()}
    assert torch.equal(gmb.load_model(save_mmsegmentation(tmp_path / "a.pth", config, renamed))(IMAGES), expected)


def test_auxiliary_head_is_ignored(mmseg_checkpoint, tmp_path):
    config, tensors, expected = mmseg_checkpoint
    tensors = tensors | {"auxiliary_head.conv_seg.bias": torch.ones(3)}
    assert torch.equal(gmb.load_model(save_mmsegmentation(tmp_path / "a.pth", config, tensors))(IMAGES), expected)


@pytest.mark.parametrize("class_names", [("background", "tree"), ("tree",)])
@pytest.mark.parametrize(("setting", "threshold"), [("", 0.3), (", threshold=0.5", 0.5), (", threshold=0.8", 0.8)])
def test_sigmoid_head_applies_its_threshold(mmseg_checkpoint, tmp_path, class_names, setting, threshold):
    config, tensors, logits = mmseg_checkpoint
    # Centers the logit on the threshold, so that both classes occur.
    shift = torch.tensor(threshold).logit() - logits[:, 0].mean()
    head = {
        "decode_head.conv_seg.weight": tensors["decode_head.conv_seg.weight"][:1],
        "decode_head.conv_seg.bias": tensors["decode_head.conv_seg.bias"][:1] + shift,
    }
    config = config.replace("num_classes=3", f"num_classes=2, out_channels=1{setting}")
    loaded = gmb.load_model(save_mmsegmentation(tmp_path / "a.pth", config, tensors | head, class_names))
    is_tree = (logits[:, 0] + shift).sigmoid() > threshold
    assert loaded.card.classes == ("background", "tree")
    assert (loaded(IMAGES).argmax(dim=1) == is_tree).float().mean() > 0.999


def make_transformers_model(labels):
    torch.manual_seed(0)
    config = SegformerConfig(hidden_sizes=[8, 16, 40, 64], depths=[1] * 4, decoder_hidden_size=8, id2label=labels)
    network = SegformerForSemanticSegmentation(config).eval()
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network


def test_transformers_sigmoid_head_gives_same_probabilities(tmp_path):
    network = make_transformers_model({0: "tree"})
    network.save_pretrained(tmp_path)
    loaded = gmb.load_model(tmp_path)
    assert loaded.card.classes == ("background", "tree")
    torch.testing.assert_close(loaded.forward_inference(IMAGES).softmax(dim=1)[:, 1:], network(IMAGES).logits.sigmoid())


def test_transformers_compiled_prefix_gives_same_logits(tmp_path):
    network = make_transformers_model({0: "roof", 1: "tree"})
    network.save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {f"_orig_mod.{name}": tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    torch.testing.assert_close(
        gmb.load_model(tmp_path).forward_inference(IMAGES), network(IMAGES).logits, atol=1e-4, rtol=0
    )


@pytest.fixture
def sharded_model(tmp_path):
    directory = tmp_path / "sharded"
    directory.mkdir()
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("config.json", "preprocessor_config.json", *index["weight_map"].values()):
        (directory / name).write_text("{}")
    return directory


def test_model_files_and_digest_include_every_shard(sharded_model, tmp_path, monkeypatch):
    monkeypatch.delenv("GMB_DINOV2", raising=False)
    assert set(list_model_files(sharded_model)) == set(sharded_model.iterdir())
    changed = shutil.copytree(sharded_model, tmp_path / "changed")
    (changed / "model-2.safetensors").write_text("[]")
    assert compute_model_digest(changed) != compute_model_digest(sharded_model)


def test_truncated_shard_index_is_named(sharded_model):
    (sharded_model / "model.safetensors.index.json").write_text('{"weight_')
    with pytest.raises(ModelError, match=r"index\.json is truncated"):
        compute_model_digest(sharded_model)
