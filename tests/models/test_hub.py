"""Weights from the Hub, through a mock server on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from helpers import are_state_dicts_equal
from mmplda.errors import UserError
from mmplda.models.hub import PINNED_REVISIONS
from mmplda.models.weights import read_pretrained_weights

STATE = {"first": torch.arange(3.0), "second": torch.ones(2)}
SHARDED_FILES = {
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {key: f"{key}.safetensors" for key in STATE}}
    ).encode(),
    **{f"{key}.safetensors": safetensors.torch.save({key: STATE[key]}) for key in STATE},
}


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        *_, revision, file_name = self.path.split("/")
        self.content = self.server.files.get(file_name, b"")
        status, error_code = self.server.failure or (200, None)
        if status == 200 and not self.content:
            status, error_code = 404, "EntryNotFound"
        self.send_response(status)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", revision if len(revision) == 40 else "a" * 40)
        self.send_header("ETag", hashlib.sha256(self.content).hexdigest())
        self.send_header("Content-Length", str(len(self.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.files = {"model.safetensors": safetensors.torch.save(STATE)}
    server.failure, server.requested_paths = None, []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("org/name", "main"),
        ("org/name@v1.0", "v1.0"),
        ("facebook/dinov2-base", PINNED_REVISIONS["facebook/dinov2-base"]),
        ("facebook/dinov2-base@main", "main"),
    ],
)
def test_explicit_revision_overrides_pinned_revision(source, revision, hub):
    assert are_state_dicts_equal(read_pretrained_weights(source), STATE)
    assert hub.requested_paths[-1].endswith(f"/resolve/{revision}/model.safetensors")


def test_shards_are_merged_and_then_read_offline(hub, monkeypatch):
    hub.files = SHARDED_FILES
    assert are_state_dicts_equal(read_pretrained_weights("org/name"), STATE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert are_state_dicts_equal(read_pretrained_weights("org/name"), STATE)
    with pytest.raises(UserError, match="offline mode is on"):
        read_pretrained_weights("org/other")


@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin", None])
def test_a_local_snapshot_is_read(file_name, tmp_path):
    if file_name is None:
        for name, content in SHARDED_FILES.items():
            (tmp_path / name).write_bytes(content)
    else:
        save = torch.save if file_name.endswith(".bin") else safetensors.torch.save_file
        save(STATE, tmp_path / file_name)
    assert are_state_dicts_equal(read_pretrained_weights(str(tmp_path)), STATE)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((503, None), "the request to the Hub failed.*503"),
        ((401, "GatedRepo"), "is a gated repository. Accept its terms"),
        ((404, "RevisionNotFound"), "has no revision 'v2'"),
        ((401, "RepoNotFound"), "neither a local path nor a public repository"),
    ],
)
def test_failure_reports_its_cause_and_requests_no_other_file(failure, message, hub):
    hub.failure = failure
    with pytest.raises(UserError, match=message):
        read_pretrained_weights("org/name@v2")
    assert {path for path in hub.requested_paths if "/resolve/" in path} == {
        "/org/name/resolve/v2/model.safetensors"
    }
