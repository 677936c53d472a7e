"""Running tasks in this process, one after another."""

from collections.abc import Generator, Sequence

from gpuflow.engine.executors.base import Outcome, describe_worker
from gpuflow.engine.plan import Plan
from gpuflow.engine.tasks.runner import Job, Runner, TaskResult


class DirectLoop:
    dashboard: str | None = None

    def __init__(self, backend: str) -> None:
        self.workers = [describe_worker(backend)]

    def require_files(self, url: str | None, run: str, inputs: Sequence[str]) -> None:
        """The loop is in the process that opened them."""

    def run(self, job: Job, plan: Plan) -> Generator[Outcome, None, None]:
        runner = Runner(job)
        try:
            for task in plan.tasks():
                try:
                    outcome: TaskResult | Exception = runner.run(task)
                except Exception as error:
                    outcome = error
                yield task, outcome
        finally:
            runner.close()
