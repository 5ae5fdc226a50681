"""A device without the virtual memory calls."""

from contextlib import closing

import numpy as np

from gpu.device.plain_arena import PlainArena
from tests.devices import network_of, session_of
from tests.onnx_models import Builder, reference


def test_programs_keep_working_when_a_later_shape_moves_the_arena(device, monkeypatch):
    monkeypatch.setattr(device, "_reserve", lambda: closing(PlainArena(device)))
    b = Builder()
    model = b.model(b.Relu(b.conv(b.input(1, 8, "H", "W"), 8, 8), name="y"))
    with session_of(device, network_of(model, shapes=[((1, 8, 2, 2),)])) as session:
        instance = session.instances["model"]
        later = instance.plan_shape(((1, 8, 9, 9),))
        with later.resources:
            for loaded in (later.loaded, instance.program_for(0), later.loaded):
                inputs = {"x": b.normal(*loaded.program.shapes[0]).astype("float32")}
                np.testing.assert_allclose(
                    loaded.infer(inputs)["y"], reference(model, inputs)["y"], 1e-4, 1e-5
                )
