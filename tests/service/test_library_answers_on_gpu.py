"""The cases that scripts/test-libraries leaves, on a GPU. `-s` shows how closely they agree."""

import pytest

from tests.library_answers import FOLDER, assert_agrees
from tests.servers import serving

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("decoder", ["cpu", "gpu"])
@pytest.mark.parametrize("name", sorted(path.parent.name for path in FOLDER.glob("*/expected.json")))
def test_a_librarys_architecture_gets_that_librarys_answer(name, decoder):
    flags = ["--device", "cuda", "--precision", "fp32", "--max-batch-size", "1", "--l2-pinning", "off"]
    with serving(FOLDER / name, *flags, "--jpeg-decoder", decoder) as server:
        print(f"\n{name}, JPEG on the {decoder}: {assert_agrees(server, name, FOLDER / name)}")
