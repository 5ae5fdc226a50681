import numpy as np
import pytest

from service.config.settings import Settings
from service.engine import opened
from service.models.source import resolve_one
from tests.onnx_models import Builder, save


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Gives a model's probe, and whether ONNX Runtime was needed for it."""
    sessions, real = [], opened.HostModel
    monkeypatch.setattr(opened, "HostModel", lambda model: sessions.append(1) or real(model))

    def open_it(seed=0, **settings):
        b = Builder(seed=seed)
        path = save(b.model(b.conv(b.input("N", 3, "H", 4), 3, 2, name="y")), tmp_path / "net.onnx")
        source = resolve_one(str(path), Settings(**settings), "this").fingerprinted()
        sessions.clear()
        return opened.open_model(source, cache_dir=tmp_path / "cache").probe, bool(sessions)

    return open_it


def test_a_second_load_has_the_same_probe_without_onnx_runtime(probe):
    (first, ran_first), (second, ran_second) = probe(), probe()
    assert (ran_first, ran_second, second.mergeable) == (True, False, True)
    np.testing.assert_equal((second.inputs, second.outputs), (first.inputs, first.outputs))


def test_other_weights_another_shape_and_a_sample_are_probed_anew(probe, tmp_path):
    np.save(sample := tmp_path / "x.npy", np.ones((1, 3, 2, 4), "float32"))
    changes = [{}, {"seed": 1}, {"shape": "3x5x4"}, {"sample_input": sample}, {"sample_input": sample}]
    assert [probe(**change)[1] for change in changes] == [True] * 5


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-99], lambda data: data[:999] + bytes(99) + data[1098:]]
)
def test_a_damaged_probe_is_run_again(probe, tmp_path, damage):
    probe()
    [path] = (tmp_path / "cache").glob("probes/*")
    path.write_bytes(damage(path.read_bytes()))
    assert [probe()[1], probe()[1]] == [True, False]
