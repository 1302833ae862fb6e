"""Typed calls to workers. A call returns a `Future` at once, so that different ranks can work on different things."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Concatenate, cast

from nemo_rl_lite.driver.samplers.launcher import SamplerLauncher
from nemo_rl_lite.errors import RunError, WorkerError, WorkerLost
from nemo_rl_lite.protocol.interfaces import Call, TrainCalls
from nemo_rl_lite.user_code.host import Host


@dataclass(eq=False)
class Future[Result]:
    """One call on some ranks. Its result is the first rank's, and it is done when all of them have answered."""

    method: str
    first_rank: int
    busy_ranks: set[int]
    _value: Any = field(default=None, repr=False)

    @property
    def is_done(self) -> bool:
        return not self.busy_ranks

    @property
    def result(self) -> Result:
        assert self.is_done
        return cast(Result, self._value)


class WorkerGroup(ABC):
    """The trainers' ranks, a sampler's or a scorer's. A subclass carries the calls, one at a time for each rank."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.is_sound = True
        """False after an error that may have left the ranks out of step with each other, or one of them dead."""
        self.sampler_launcher: SamplerLauncher | None = None
        """The trainers of a plan with samplers apart have one."""
        self.scorers: dict[str, WorkerGroup] = {}
        """The trainers have one for each of `Plan.scorers`."""
        self._future_of: dict[int, Future[Any]] = {}

    def put[Value](self, value: Value) -> Value:
        """Serialises a value once. The result stands for it as an argument of calls, and is of no other use."""
        return value

    def submit[**Arguments, Result](
        self,
        ranks: Sequence[int],
        method: Callable[Concatenate[Any, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        """Starts a method of `protocol.interfaces` on these ranks. Only the first sends its result back."""
        future = Future[Result](method.__name__, ranks[0], set(ranks))
        with self._noting_failures([future]):
            for rank in ranks:
                assert rank not in self._future_of, f"Rank {rank} is still in a call."
                self._future_of[rank] = future
                self._send(rank, Call(future.method, args, kwargs, wants_result=rank == future.first_rank))
        return future

    def wait_any[Result](self, futures: Collection[Future[Result]]) -> list[Future[Result]]:
        """Waits until at least one is done, and returns all that are. Raises the error of any rank that fails."""
        while not any(future.is_done for future in futures):
            self._collect(futures)
        return [future for future in futures if future.is_done]

    def wait_all[Result](self, futures: Sequence[Future[Result]]) -> list[Result]:
        while not all(future.is_done for future in futures):
            self._collect(futures)
        return [future.result for future in futures]

    def call_all[**Arguments, Result](
        self, method: Callable[Concatenate[Any, Arguments], Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> list[Result]:
        """Calls a method on every rank, and waits for every rank's result."""
        return self.wait_all([self.submit([rank], method, *args, **kwargs) for rank in range(self.size)])

    def other_hosts(self, prepare: Callable[[], object]) -> AbstractContextManager[Sequence[Host]]:
        """Opens a host for users' code on each of the workers' nodes but the driver's own."""
        return nullcontext(())

    @abstractmethod
    def _send(self, rank: int, call: Call) -> None:
        """Starts `call.run(worker)` on a rank."""

    @abstractmethod
    def _receive(self, ranks: Collection[int]) -> dict[int, Any]:
        """Waits until at least one of these ranks has answered, and returns the answers by rank."""

    def _collect(self, futures: Collection[Future[Any]]) -> None:
        with self._noting_failures(futures):
            for rank, value in self._receive(self._future_of.keys()).items():
                future = self._future_of.pop(rank)
                future.busy_ranks.remove(rank)
                if rank == future.first_rank:
                    future._value = value

    @contextmanager
    def _noting_failures(self, futures: Collection[Future[Any]]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._future_of.clear()
            if not self._stays_sound(error, {future.method for future in futures}):
                self.is_sound = False
            raise

    def _stays_sound(self, error: BaseException, methods: set[str]) -> bool:
        if not isinstance(error, RunError):
            return False
        is_alone = self.size == 1 and not isinstance(error, WorkerLost)
        only_writing_failed = methods == {TrainCalls.is_saved.__name__} and not isinstance(error, WorkerError)
        return is_alone or only_writing_failed
