from gpu.kernels.launch import H100
from gpu.kernels.precision import Precision
from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.plan.planner import ModelRequest, plan_model
from gpu.providers.interface import Target
from tests.devices import network_of
from tests.onnx_models import Builder, random_inputs, reference, relative_error


def three_layers():
    b = Builder()
    x = b.Relu(b.conv(b.input("N", 8, 4, 4), 8, 8, name="first"))
    x = b.Relu(b.conv(x, 8, 8, name="second"))
    return b.model(b.Softmax(b.conv(x, 8, 8, name="third"), axis=1, name="y"))


def request_for(model, **layers):
    return ModelRequest("model", network_of(model, [2]), Precision.FP16, layer_precisions=layers)


def types_by_step(request):
    [program] = plan_model(request, Target(H100)).programs
    operands = {step.name: step.problem.operands() for step in program.steps}
    return {name: (next(iter(own.values())).dtype, own["y"].dtype) for name, own in operands.items()}


def test_convolutions_are_as_narrow_as_the_precision_and_a_softmax_writes_float32():
    types = types_by_step(request_for(three_layers()))
    assert types["first"] == types["second"] == types["third"] == ("float16", "float16")
    assert types["y"] == ("float16", "float32")
    assert not any("cast" in name for name in types)


def test_a_layer_of_another_precision_gets_a_conversion_on_each_side():
    types = types_by_step(request_for(three_layers(), second=Precision.TF32))
    assert (types["second/cast_x"], types["second"], types["third/cast_x"]) == (
        ("float16", "float32"),
        ("float32", "float32"),
        ("float32", "float16"),
    )


def test_a_model_of_mixed_precisions_matches_onnx_runtime(device):
    inputs = random_inputs(model := three_layers())
    with open_session(device, [request_for(model, second=Precision.TF32)], Options(l2_mode="off")) as session:
        actual = session.instances["model"].program_for(2).infer(inputs)["y"]
    assert relative_error(actual, reference(model, inputs)["y"]) < 2e-3
