import pytest

from gpu.errors import UserError
from service.config.text_files import read_text


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be"))]
)
def test_the_byte_order_mark_picks_the_encoding_and_is_dropped(tmp_path, mark, encoding):
    (path := tmp_path / "labels.txt").write_bytes(f"{mark}mütze\r\n猫\rlast\n".encode(encoding))
    assert read_text(path) == "mütze\n猫\nlast\n"


@pytest.mark.parametrize(
    ("data", "says"),
    [
        ("one\nmütze".encode("latin-1"), "line 2, is not UTF-8"),
        (b"\xef\xbb\xbfone\n\n\xfc", "line 3, is not UTF-8"),
        ("one".encode("utf-16")[:-1], "line 1, is not UTF-8"),
        ("one".encode("utf-16-le"), "is not UTF-8 text"),
        ("one".encode("utf-32"), "is not UTF-8 text"),
    ],
    ids=["Latin-1", "after a mark", "cut-off UTF-16", "UTF-16 with no mark", "UTF-32"],
)
def test_bytes_that_are_not_text_are_refused(tmp_path, data, says):
    (path := tmp_path / "labels.txt").write_bytes(data)
    with pytest.raises(UserError, match=says):
        read_text(path)
