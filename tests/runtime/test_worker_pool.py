import signal
from concurrent.futures import ThreadPoolExecutor

import fieldlens as fl


def test_map_ordered_returns_results_in_task_order():
    with ThreadPoolExecutor(2) as pool:
        results = fl.Workers(pool, 2).map_ordered(pow, ((n, 2) for n in range(11)))
        assert list(results) == [n * n for n in range(11)]


def test_sigint_is_blocked_in_new_worker_but_not_in_parent():
    with fl.using_threads(2), fl.local_workers(2) as workers:
        assert signal.SIGINT in workers.executor.submit(signal.pthread_sigmask, signal.SIG_BLOCK, ()).result()
        assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
