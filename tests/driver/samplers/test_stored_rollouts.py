import json
from dataclasses import asdict

import numpy as np
import pytest

from nemo_rl_lite.data.prompt import Prompt
from nemo_rl_lite.driver.rollout import stored_rollouts
from nemo_rl_lite.driver.rollout.episode import Ending, Episode, to_batch
from nemo_rl_lite.driver.rollout.runner import Rollouts
from nemo_rl_lite.driver.rollout.scores import Scores
from nemo_rl_lite.errors import UserError
from nemo_rl_lite.protocol.types import Completion, Routing
from tests.jobs import ROOT

FORMAT_1 = ROOT / "tests/formats/rollouts/1.npz"


def a_batch():
    prompt = Prompt(
        np.array([5, 6, 7], np.int32), [{"role": "user", "content": "Grüße \ud800"}], {"answer": None}, "rows.jsonl", 4
    )
    episodes = [Episode(prompt, 0, seed) for seed in range(2)]
    for seed, episode in enumerate(episodes):
        routing = Routing(np.ones((2, 1, 2), np.int16), np.full((2, 1, 2), seed, np.int16))
        episode.add_turn(Completion(np.array([8, seed]), np.array([-1.5, -2]), True, [3, 4], routing, [1, 2]), "Hi.")
        episode.transcript.ending = Ending.DONE
        episode.transcript.step_rewards[1] = seed or None
    rewards = np.array([[np.nan, 0.5]])
    scores = Scores(rewards, {"judge": rewards}, {"asked": [2.0]}, {(0, 1): {"why": "x"}}, {(0, 0): "It is down."}, 1)
    return Rollouts(to_batch(episodes), [[episode.transcript for episode in episodes]], scores, False, True, False, [])


def test_a_batch_comes_back_whole_from_a_new_file_and_from_one_of_format_1(tmp_path):
    stored_rollouts.write(a_batch(), tmp_path / "new.npz")
    for file in (tmp_path / "new.npz", FORMAT_1):
        np.testing.assert_equal(asdict(stored_rollouts.read(file)), asdict(a_batch()))


def test_a_later_format_is_refused(tmp_path):
    np.savez(tmp_path / "later.npz", json=np.frombuffer(json.dumps({"format": 2}).encode(), np.uint8))
    with pytest.raises(UserError, match="has format 2"):
        stored_rollouts.read(tmp_path / "later.npz")
