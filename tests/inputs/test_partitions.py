"""The rows that wait for a join cannot be read from the disk."""

import pandas as pd

from topdown.inputs.partitions import partitioned, rounds
from topdown.reading.chunks import read_table
from topdown.reading.sources import TableFile


def test_rows_that_are_set_aside_are_encrypted_in_a_file_with_no_name(tmp_path):
    keys = [f"household {number}" for number in range(300)]
    chunks = read_table(TableFile(path=pd.DataFrame({"key": keys})), ["key"], "input")
    with partitioned((([chunk.column("key")], {}) for chunk in chunks), tmp_path) as table:
        table.file.seek(0)
        content = table.file.read()
        assert content and b"household" not in content
        assert not list(tmp_path.iterdir())
        found = [key for parts in rounds(table) for key in table.read(parts).keys.to_pylist()]
    assert sorted(found) == sorted(keys)
