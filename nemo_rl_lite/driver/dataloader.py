"""What each step gets: its rows and its learning rate."""

import math

import numpy as np

from nemo_rl_lite.driver.lr_schedule import learning_rate
from nemo_rl_lite.errors import ConfigIssue, SettingsError
from nemo_rl_lite.planning.plan import Plan


class DataLoader:
    """The training rows, batch by batch. An epoch's last batch may be short, unless `data.drop_last` is set."""

    def __init__(self, plan: Plan, rows: int) -> None:
        settings = plan.settings
        self.settings = settings
        self.size = settings.rollout.prompts_per_batch if settings.rollout else plan.batch_size
        self.per_epoch = rows // self.size if settings.data.drop_last else math.ceil(rows / self.size)
        if not self.per_epoch:
            rule = f"It leaves nothing, as a batch takes {self.size:,} rows and there are {rows:,}."
            raise SettingsError([ConfigIssue("data.drop_last", True, rule, "a smaller batch, or data.drop_last=false")])
        loop = settings.loop
        counts_epochs = loop.stop_at_first_limit or not loop.max_num_steps
        self.limit = loop.max_num_epochs * self.per_epoch if counts_epochs else None
        """The batches that the run may take, if its epochs are limited."""
        self.steps = min(filter(None, (loop.max_num_steps, self.limit)))
        """The most steps. With dynamic sampling a step may take several batches, and the data may end sooner."""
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
        follows_data = self.limit == self.steps and is_warm and not policy.scheduler.lr_decay_iters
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
