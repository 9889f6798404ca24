import signal

import pytest

from fieldlens.runtime import Workers
from fieldlens.runtime.task_runner import open_task_runner

TASKS = {"a": (2, 3), "b": (3, 2), "c": (2, 5)}


def test_run_tasks_computes_only_results_that_are_not_stored():
    store = {"b": -1}
    with open_task_runner(
        "powers", task_count=3, store=store, workers=Workers(), show_progress=True
    ) as runner:
        results = list(runner.run_tasks(pow, TASKS))
        assert runner.progress.n == 3
    assert results == [("b", -1), ("a", 8), ("c", 32)]
    assert store == dict(results)


def test_interrupt_keeps_finished_results_in_the_store():
    def interrupt_at_second_task(base, exponent):
        if base == 3:
            signal.raise_signal(signal.SIGINT)
        return base**exponent

    store = {}
    with (
        pytest.raises(KeyboardInterrupt),
        open_task_runner("powers", task_count=3, store=store, workers=Workers()) as runner,
    ):
        list(runner.run_tasks(interrupt_at_second_task, TASKS))
    assert store == {"a": 8}
