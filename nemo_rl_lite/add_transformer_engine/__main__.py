"""The command line of the installer."""

import argparse
import sys

from nemo_rl_lite.add_transformer_engine import stamp
from nemo_rl_lite.add_transformer_engine.steps import add
from nemo_rl_lite.errors import exit_status

parser = argparse.ArgumentParser(
    "python -m nemo_rl_lite.add_transformer_engine",
    description="Builds Transformer Engine for this environment's torch, and installs it. Needs no GPU.",
)
parser.add_argument("--if-stale", action="store_true", help="do nothing if it has been built for this torch")
if not (parser.parse_args().if_stale and stamp.is_current()):
    sys.exit(exit_status(add))
