import pytest

import fieldlens as fl


@pytest.fixture(autouse=True, scope="module")
def single_thread():
    """Use one thread: small networks do not benefit from more, and workers take seconds to start."""
    torch = pytest.importorskip("torch")
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with fl.using_threads(1):
        yield
    torch.set_num_threads(original_thread_count)
