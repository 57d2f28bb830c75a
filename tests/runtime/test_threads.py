"""How work is shared among threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bt_runtime import Classifier
from bt_runtime.engines import choose_engine
from bt_runtime.inference.chunks import even_batches
from bt_runtime.support.threads import helped_map
from tests.helpers import head
from tests.toy_model import toy_path

PATIENCE_S = 30


@given(st.integers(0, 200), st.integers(1, 32), st.integers(1, 8))
def test_every_stream_gets_as_many_batches_of_one_size(count, most, streams):
    batches = even_batches(range(count), most, streams)
    assert [part for batch in batches for part in batch] == list(range(count))
    sizes = set(map(len, batches)) or {1}
    assert max(1, max(sizes) - 1) <= min(sizes) <= max(sizes) <= most
    assert len(batches) % streams == 0 or sizes == {1}


def test_idle_threads_help():
    all_three = threading.Barrier(3, timeout=PATIENCE_S)
    with ThreadPoolExecutor(4) as pool:
        found = helped_map(pool, 2, lambda number: (all_three.wait(), number)[1], range(9))
        assert list(found) == list(range(9))


def test_a_thread_of_a_busy_pool_does_its_own_work():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: list(helped_map(pool, 3, abs, [-1, -2, -3]))).result(PATIENCE_S) == [1, 2, 3]
    assert list(helped_map(pool, 3, abs, [-1, -2])) == [1, 2], "nor does a closed pool stop it"


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_error_reaches_the_caller_after_the_results_before_it(kind):
    def work(number):
        if number == 5:
            raise kind
        return number

    with ThreadPoolExecutor(2) as pool:
        found = helped_map(pool, 2, work, range(50))
        assert [next(found) for _ in range(5)] == list(range(5))
        with pytest.raises(kind):
            next(found)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(("is_heavy", "threads", "opened"), [(True, 2, 1), (True, 1, 0), (False, 2, 0)])
def test_lone_slices_of_a_heavy_model_get_all_the_cores(monkeypatch, backend, is_heavy, threads, opened):
    calls = []

    def noted(name, model, settings):
        name, engine = choose_engine(name, model, settings)
        run, engine.run = engine.run, lambda images: calls.append(engine) or run(images)
        assert (engine.streams, settings.threads) == (1, threads)
        return name, engine

    monkeypatch.setattr("bt_runtime.model.ModelInfo.is_heavy", is_heavy)
    monkeypatch.setattr("bt_runtime.inference.lone.choose_engine", noted)
    classifier = Classifier(toy_path(), backend, threads=threads)
    if classifier.engine.streams < threads:
        pytest.skip("OpenVINO starts no more streams than there are cores")
    first, *later = (classifier.predict(head(lesion=True)).probabilities for _ in range(4))
    assert later == [pytest.approx(first, abs=1e-4)] * 3
    assert len(list(classifier.predict_many([head()] * 6))) == 6
    assert (len(set(calls)), len(calls)) == (opened, 3 * opened)
