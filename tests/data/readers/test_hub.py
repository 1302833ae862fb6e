"""Hub ids, through the real `datasets` client and a stand-in for the hub on loopback."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.fixtures import numbered

COMMIT = "c" * 40
PARTS = {subset: {split: f"{subset}/{split}.parquet" for split in ("train", "test")} for subset in ("main", "other")}
CONFIGS = [
    {"config_name": subset, "data_files": [{"split": split, "path": path} for split, path in paths.items()]}
    for subset, paths in PARTS.items()
]
CLIENT = """
import json, sys, datasets
from nemo_rl_lite.data.prepare import prepare
from nemo_rl_lite.errors import UserError
from tests.data.fixtures import plan_for
datasets.config.USE_PARQUET_EXPORT = False  # that service is on another host
for path, options in json.loads(sys.argv[2]):
    try:
        prepared = prepare(plan_for(path, sys.argv[1], algorithm="grpo", **options))
        both = prepared.train, prepared.validation or []
        print([rows.prompt(i).content for rows in both for i in range(len(rows))])
    except UserError as error:
        print(repr(error))
"""


def parquet(name):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(numbered(2, name)), out)
    return out.getvalue()


FILES = {path: parquet(f"{subset} {split} ") for subset in PARTS for split, path in PARTS[subset].items()}
FILES["README.md"] = f"---\nconfigs: {json.dumps(CONFIGS)}\n---\n".encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        _, known, path = unquote(urlsplit(self.path).path).partition("/datasets/acme/sums")
        action, _, name = [*path.split("/", 3), "", "", ""][1:4]
        entries = [{"type": "file", "path": file, "size": len(data), "oid": COMMIT} for file, data in FILES.items()]
        entries += [{"type": "directory", "path": subset, "oid": COMMIT} for subset in PARTS]
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if action == "resolve":
            body = FILES.get(name)
        elif action == "tree":
            body = json.dumps([entry for entry in entries if os.path.dirname(entry["path"]) == name]).encode()
        else:
            body = json.dumps([] if action == "paths-info" else {"id": "acme/sums", "sha": COMMIT}).encode()
        found = known and body is not None
        body = body if found else b""
        self.send_response(200 if found else 404)
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_hub_id_gives_its_subset_and_split_and_then_works_offline(
    hub, request, tmp_path, tokenizer_folder, load_rows
):
    load_rows(numbered(1))  # puts the tokenizer in the cache
    validation = {"data_path": "acme/sums", "subset": "other", "split": "test"}
    cases = [
        ("acme/sums", {"subset": "main", "data": {"validation": validation}}),
        ("acme/sums", {"subset": "main", "split": "train[:1]"}),
        ("acme/sums", {"subset": "main", "data": {"fast_cache_load": True}}),
        ("acme/sums", {}),
        ("acme/sums", {"subset": "main", "split": "dev"}),
        ("acme/missing", {}),
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "hf"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    command = [sys.executable, "-c", CLIENT, str(tokenizer_folder), json.dumps(cases)]
    done = subprocess.run(command, cwd=request.config.rootpath, env=env, capture_output=True, text=True)
    assert done.stderr == ""
    both, sliced, fast, no_subset, no_split, missing = done.stdout.splitlines()
    assert both == str(["main train 0", "main train 1", "other test 0", "other test 1"])
    assert sliced == str(["main train 0"])
    assert fast == str(["main train 0", "main train 1"])
    assert "'main', 'other'" in no_subset.replace("\\", "")
    assert "data.train.subset" in no_subset
    assert "Unknown split" in no_split
    assert "data.train.split" in no_split
    assert "acme/missing is not a file or folder" in missing
    # A Slurm job runs offline, on what the login node has fetched.
    offline = [*command[:-1], json.dumps(cases[:1])]
    env["HF_HUB_OFFLINE"] = "1"
    done = subprocess.run(offline, cwd=request.config.rootpath, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == [both]
