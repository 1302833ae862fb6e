"""What each step gets: its rows and its learning rate."""

import math

import numpy as np

from nemo_rl_lite.driver.lr_schedule import learning_rate
from nemo_rl_lite.planning.plan import Plan


class DataLoader:
    """The training rows, batch by batch. Each epoch takes every row once, so its last batch may be short."""

    def __init__(self, plan: Plan, rows: int) -> None:
        settings = plan.settings
        self.settings = settings
        self.size = settings.rollout.num_prompts_per_step if settings.rollout else plan.batch_size
        self.per_epoch = math.ceil(rows / self.size)
        self.steps = settings.loop.max_num_steps or settings.loop.max_num_epochs * self.per_epoch
        """The most steps. With dynamic sampling a step may take several batches, and the data may end sooner."""
        self.limit = None if settings.loop.max_num_steps else self.steps
        """The batches that the run may take, if it is measured in epochs."""
        self.taken = 0
        """All that a checkpoint needs to hold of the position in the data, and of the samples' seeds."""
        self._epoch = -1
        self._order = np.arange(rows)

    @property
    def is_used_up(self) -> bool:
        return self.limit is not None and self.taken >= self.limit

    def ends_with(self, step: int) -> bool:
        return step >= self.steps or self.is_used_up

    def learning_rate(self, step: int) -> float:
        """Returns the rate of the step that is about to begin. In a run of epochs the decay follows the data."""
        policy = self.settings.policy
        is_warm = step > policy.scheduler.lr_warmup_iters
        follows_data = self.limit and is_warm and not policy.scheduler.lr_decay_iters
        return learning_rate(self.taken + 1 if follows_data else step, self.steps, policy)

    def next_batch(self) -> list[int]:
        """Returns the indices of the next batch's rows."""
        self.taken += 1
        return self.batch(self.taken)

    def batch(self, number: int) -> list[int]:
        """Returns the same for any batch, counted from 1, without taking it."""
        epoch, position = divmod(number - 1, self.per_epoch)
        if self.settings.data.shuffle and epoch != self._epoch:
            self._order = np.random.default_rng([self.settings.seed, epoch]).permutation(len(self._order))
        self._epoch = epoch
        return self._order[position * self.size : (position + 1) * self.size].tolist()
