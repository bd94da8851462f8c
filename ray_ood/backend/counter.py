"""The actor behind the dashboard's progress bar. It stands apart so that it imports no torch."""

import queue

import ray


class TrialCounter:
    """The bar counts Ray's tasks, so each trial to come waits here as a task, in one queue."""

    def __init__(self) -> None:
        ray._private.worker.global_worker._enable_record_actor_task_log = True
        self.logs: queue.SimpleQueue[str] = queue.SimpleQueue()

    def trial(self) -> None:
        print(self.logs.get(), flush=True)

    def release(self, logs: list[str]) -> None:
        """End one waiting task for each of `logs`."""
        for log in logs:
            self.logs.put(log)
