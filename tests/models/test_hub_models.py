"""Models and tokenizers by hub id, through the real client and a stand-in for a mirror on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.launch import job as launched
from nemo_rl_lite.models import hub
from tests.jobs import SFT

OLD = "a" * 40
NEW = "b" * 40
SHARDS = {"first": "model-1.safetensors", "second": "model-2.safetensors"}


class Mirror(BaseHTTPRequestHandler):
    """A hub mirror that serves files, and answers all else with a bare 404."""

    def do_GET(self):
        server = self.server
        revision, _, name = self.path.removeprefix("/acme/tiny/resolve/").partition("/")
        commit = server.branches.get(unquote(revision), revision)
        body = server.commits.get(commit, {}).get(name)
        self.send_response(server.failures.get(name, 404 if body is None else 200))
        if body is not None:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(model, tmp_path, monkeypatch):
    files = {file.name: file.read_bytes() for file in model.iterdir() if file.name != hub.WEIGHTS}
    files[hub.WEIGHTS_INDEX] = json.dumps({"weight_map": SHARDS}).encode()
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.commits = {commit: files | dict.fromkeys(SHARDS.values(), commit.encode()) for commit in (OLD, NEW)}
        server.branches = {"main": OLD, "refs/pr/1": NEW}
        server.failures = {}
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr(hub, "_snapshots", {})
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def as_a_new_process():
    hub._snapshots.clear()


def commit_of(folder):
    [commit] = {file.read_text() for file in hub.weight_files(folder)}
    return commit


def test_a_mirror_that_lists_no_files_gives_the_tokenizer_and_sharded_weights(mirror, job):
    assert commit_of(hub.fetch_weights("acme/tiny")) == OLD
    by_id = prepare(job.plan(SFT, {"policy.model_name": "acme/tiny", "policy.tokenizer.name": "acme/tiny@refs/pr/1"}))
    assert by_id.tokenizer.identity == prepare(job.plan(SFT)).tokenizer.identity


@pytest.mark.parametrize("revision", [NEW, "refs/pr/1"])
def test_a_revision_can_be_pinned(mirror, revision):
    assert commit_of(hub.fetch_weights(f"acme/tiny@{revision}")) == NEW
    assert hub.pinned(f"acme/tiny@{revision}") == f"acme/tiny@{NEW}"


def test_a_branch_that_moves_does_not_change_a_run_or_its_queued_job(mirror, job, tmp_path):
    plan = job.plan(SFT, {"policy.model_name": "acme/tiny"})
    mirror.branches["main"] = NEW
    assert commit_of(hub.fetch_weights("acme/tiny")) == OLD
    launched.write_settings(plan, tmp_path / "settings.json")
    as_a_new_process()
    assert commit_of(hub.fetch_weights(launched.read_plan(tmp_path / "settings.json").model_name)) == OLD


@pytest.mark.parametrize("name", ["acme/tiny", f"acme/tiny@{NEW}"])
@pytest.mark.parametrize("cause", ["offline", "unreachable"])
def test_a_warm_cache_serves_without_the_hub(mirror, monkeypatch, name, cause):
    folder = hub.fetch_weights(name)
    if cause == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        mirror.shutdown()
        mirror.server_close()
    as_a_new_process()
    assert hub.fetch_weights(name) == folder
    (folder / SHARDS["second"]).unlink()
    with pytest.raises(UserError, match=f"{SHARDS['second']} is not in the cache"):
        hub.fetch_weights(name)


def test_a_tokenizer_needs_no_model_beside_it(mirror, monkeypatch):
    del mirror.commits[OLD]["config.json"]
    assert (hub.small_files("acme/tiny") / "tokenizer.json").is_file()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    as_a_new_process()
    assert (hub.small_files("acme/tiny") / "tokenizer.json").is_file()


def test_a_template_that_fails_to_come_is_not_taken_for_absent(mirror):
    mirror.failures["chat_template.jinja"] = 403
    with pytest.raises(UserError, match="403"):
        hub.small_files("acme/tiny")


@pytest.mark.parametrize(("name", "cause"), [("acme/tiny@", "no revision"), ("acme/tiny@v9", "no config.json")])
def test_a_wrong_revision_is_named(mirror, name, cause):
    with pytest.raises(UserError, match=f"{name} .*{cause}"):
        hub.fetch_weights(name)


def test_a_node_with_part_of_the_model_completes_it_at_the_drivers_commit(mirror):
    folder = hub.fetch_weights("acme/tiny")
    (folder / SHARDS["second"]).unlink()
    mirror.branches["main"] = NEW
    as_a_new_process()
    assert commit_of(hub.on_this_node("acme/tiny", folder)) == OLD


def test_a_node_that_lacks_a_local_model_says_so_and_asks_no_hub(mirror, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "acme/tiny", ignore=shutil.ignore_patterns(hub.WEIGHTS))
    with pytest.raises(UserError, match=f"does not see {folder / hub.WEIGHTS}"):
        hub.on_this_node("acme/tiny", folder)
