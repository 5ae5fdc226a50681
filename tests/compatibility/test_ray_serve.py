"""`service.ray_serve.app:build`, which Ray Serve's config files name. No test here starts Ray."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")

# In a process of its own, since importing Ray changes sys.path and logging.
SCRIPT = """
import json, sys
import ray
from ray import serve

ray.init = lambda *args, **kwargs: sys.exit("build started Ray")
ray.cluster_resources = lambda: {"GPU": 2}
from service.ray_serve.app import build

def outcome(args):
    try:
        application = build(args)
    except ValueError:
        return "refused"
    assert isinstance(application, serve.Application)
    deployment = application._bound_deployment
    passed_on = "model.onnx" in repr([deployment.init_args, deployment.init_kwargs])
    return [deployment.name, deployment.num_replicas, passed_on]

print(json.dumps([outcome(args) for args in json.loads(sys.argv[1])]))
"""


def test_build_takes_the_arguments_of_serve_and_names_its_deployment():
    """A user's config file sets the number of replicas by the deployment's name."""
    cases = [{}, {"arguments": "model.onnx --precision fp16"}, {"no_such_argument": "1"}]
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(cases)], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [["convserve", 2, False], ["convserve", 2, True], "refused"]
