"""Requests to Hugging Face, recorded by a mock server on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gmb.errors import ModelError
from gmb.experiments.study import StudyConfig
from gmb.models.hub import locate_model
from gmb.training.run_directory import RunConfig

COMMIT = "a" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        if "/tree/" in self.path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in FILES.items()]
            body = json.dumps(entries).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "city/trees", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = FILES[self.path.rpartition("/")[2]]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET  # noqa: N815

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_downloads_send_no_telemetry_if_the_client_was_imported_first(hub, tmp_path):
    code = """
from huggingface_hub import snapshot_download
from gmb.models.dinov2_hub import _download_weights
from gmb.models.hub import locate_model
assert _download_weights(lambda *_: None).read_bytes() == b"weights"
assert (locate_model("hf://city/trees") / "model.safetensors").read_bytes() == b"weights"
"""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HF_") and name not in ("DISABLE_TELEMETRY", "DO_NOT_TRACK")
    }
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=120)
    assert [path for path, _ in hub.requests if "city/trees" not in path and "dinov2-small" not in path] == []
    assert [agent for _, agent in hub.requests if "torch" in agent or "agent/" in agent] == []


@pytest.mark.parametrize("name", ["runs/first", "nvidia/mit-b0", "hf:/city/trees", "hf://trees", "hf://a/b/c.pth"])
def test_name_that_is_not_a_hub_url_is_never_sent(name, monkeypatch, tmp_path):
    requested = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: requested.append(name))
    with pytest.raises(ModelError, match="hf://OWNER/NAME"):
        locate_model(name)
    assert requested == []


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Holds `city/trees`, as after a download."""
    repository = tmp_path / "models--city--trees"
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "snapshots" / COMMIT / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))


@pytest.mark.parametrize("key", ["start", "teacher"])
@pytest.mark.parametrize(("stored", "expected"), [("city/trees", "hf://city/trees"), ("weights/mit", "weights/mit")])
def test_stored_bare_id_is_migrated_only_if_it_was_downloaded(hub_cache, key, stored, expected):
    request = RunConfig.model_validate({"dataset": "", "recipe": {key: stored}})
    assert getattr(request.recipe, key) == expected


def test_bare_id_in_a_new_record_is_not_migrated(hub_cache):
    request = RunConfig.model_validate({"dataset": "", "recipe": {"start": "city/trees"}, "explicit_keys": []})
    assert request.recipe.start == "city/trees"


def test_stored_variant_is_migrated_and_keeps_its_name(hub_cache):
    variant = {"name": "start=city/trees", "settings": {"start": "city/trees"}}
    study_config = StudyConfig.model_validate(
        {"request": {"dataset": "", "recipe": {}}, "plan": {}, "variants": [variant]}
    )
    assert study_config.build_training_configs()[0].start == "hf://city/trees"
    assert study_config.variants[0].name == "start=city/trees"
