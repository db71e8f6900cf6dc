import json

import pytest

import topdown
from topdown.common.errors import CheckError, UserError


@pytest.mark.parametrize(
    ("version", "share", "error", "message"),
    [
        (2, "1", UserError, "has format version 2; this topdown reads up to 1"),
        (1, "1/2", CheckError, "products.json is damaged"),
        (1, "1/0", CheckError, "products.json is damaged"),
    ],
)
def test_a_later_list_of_products_is_told_from_a_damaged_one(tmp_path, version, share, error, message):
    index = {"format_version": version, "products": [{"name": "persons", "share": share}]}
    (tmp_path / "products.json").write_text(json.dumps(index))
    with pytest.raises(error, match=message):
        topdown.verify(tmp_path)
