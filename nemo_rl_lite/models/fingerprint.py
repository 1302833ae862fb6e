"""Tells whether a folder holds the model that a run started from."""

import hashlib
import json
from pathlib import Path

from nemo_rl_lite.models import hub
from nemo_rl_lite.storage.manifest import probes


def model_fingerprint(folder: Path) -> str:
    """Returns a hash of the config and of probes of the weights, which read quickly and change with any training."""
    config = json.loads((folder / "config.json").read_bytes())
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for path in hub.weight_files(folder):
        digest.update(b"".join(probes(path)))
    return digest.hexdigest()[:32]
