"""Reads the recorded facts of release 0.1.0, and puts JSON documents in the same form."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples"
RELEASE = SAMPLES / "release-0.1.0"
# These objects' keys depend on the model: operands, shapes and reasons.
_MAPS = ("buffers", "profiles", "failed_kernels")


def facts(file_name):
    """The lines of a sample file, without its comments."""
    lines = [line for line in (RELEASE / file_name).read_text().splitlines() if line and line[0] != "#"]
    assert lines, f"{file_name} has no facts"
    return lines


def missing(file_name, observed):
    """The released facts that are not among the observed ones."""
    return sorted(set(facts(file_name)) - set(observed))


def key_paths(value, path=""):
    """Yields every key of a JSON document at every level, such as `programs[].steps[].buffers.*.arena`."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            name = "*" if path.rpartition(".")[2] in _MAPS else key
            yield (inner := f"{path}.{name}" if path else name)
            yield from key_paths(item, inner)
