"""Tasks that no launch follows: those an earlier daemon left, and those of pods that are gone."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable

from wagid.builtin.fargate import status
from wagid.builtin.fargate.aws import AwsError, jittered
from wagid.builtin.fargate.ecs import Ecs, Once, is_stopped, is_stopping, task_id
from wagid.builtin.fargate.watching import Watch, Watcher
from wagid.hookspecs import Backoff, Json

log = logging.getLogger(__name__)


async def happens(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


class Inventory:
    def __init__(self, ecs: Ecs, watcher: Watcher) -> None:
        self.ecs = ecs
        self.watcher = watcher
        self.wanted: set[str] = set()  # UIDs of the pods whose tasks are not orphans.
        self.last_ended: dict[
            str, str
        ] = {}  # By pod UID: a task that stale replies may still show as running.
        # Stopped ones too: a task that ended while the daemon was away must not run again.
        self._at_start = Once(lambda: ecs.own_tasks("RUNNING", "STOPPED"))

    def close(self) -> None:
        self._at_start.cancel()

    def backoff(self) -> Backoff:
        interval = self.ecs.settings.poll_interval
        return Backoff(interval, interval * 30)

    async def tasks(self, pod_uid: str, *, look_again: bool) -> list[Json]:
        """The pod's tasks from before this daemon; with `look_again`, also those that run now."""
        found = (await self._at_start.get()).get(pod_uid, [])
        if look_again:
            found = found + await self.ecs.tasks_of(pod_uid)
        by_arn = {task["taskArn"]: task for task in found}
        return [task for arn, task in by_arn.items() if arn != self.last_ended.get(pod_uid)]

    async def settle(self, pod_uid: str) -> None:
        """The pod's tasks from before this daemon are dealt with."""
        (await self._at_start.get()).pop(pod_uid, None)

    async def stop(self, watch: Watch, reason: str) -> None:
        """Return when the task has stopped. StopTask fails for a task that is not visible yet."""
        watch.urgent, backoff = True, self.backoff()
        while not watch.ended.is_set() and not is_stopping(watch.task):
            try:
                await self.ecs.stop(watch.arn, reason)
                break
            except AwsError as error:
                log.warning("task %s is not stopped yet: %s", task_id(watch.arn), error)
            await happens(watch.ended, jittered(backoff.next()))
        await watch.ended.wait()

    async def stop_all(self, tasks: Iterable[Json], reason: str) -> None:
        async def stop(task: Json) -> None:
            with self.watcher.watch(
                task["taskArn"], status.moment(task, "createdAt") or time.time()
            ) as watch:
                watch.task = task
                await self.stop(watch, reason)

        await asyncio.gather(*(stop(task) for task in tasks if not is_stopped(task)))

    async def stop_orphans(self) -> None:
        """Tell this node's tasks that belong to none of its pods to stop."""
        failure = None
        for uid, tasks in (await self.ecs.own_tasks("RUNNING")).items():
            for task in tasks:
                if uid not in self.wanted and not is_stopping(task):
                    log.info("stopping task %s, whose pod %s is gone", task_id(task["taskArn"]), uid)
                    try:
                        await self.ecs.stop(task["taskArn"], "Its pod is no longer on the node")
                    except AwsError as error:
                        failure = error
        if failure:
            raise failure
