"""Folders with links in them, and folders of Parquet parts."""

import pandas as pd
import pytest

from pipit_model.inputs.errors import InputError
from pipit_model.inputs.folders import files_below
from pipit_model.inputs.sheets import Source
from pipit_model.inputs.table_files import TableFile

FRAME = pd.DataFrame({"mass": [1.5, 2, 3, 4], "town": ["São Paulo", "São Paulo", "a/b", None]})


def test_linked_folders_are_listed_once_and_loops_are_not_followed(tmp_path):
    for name in ("data/b/1", "data/b/.cache/2", "disk/more/3", "disk/private", "beside"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {
        "data/a": "data/b",
        "data/c": "disk/more",
        "data/d": "disk/more",
        "data/b/root": "data",
        "data/b/above": ".",
        "disk/more/up": "disk",
        "disk/more/back": "data",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    assert files_below(tmp_path / "data") == [tmp_path / "data/b/1", tmp_path / "data/c/3"]


def read(folder):
    file = TableFile(Source(folder), ["mass"])
    return file.header, [record.cells for record in file]


def test_partition_folders_are_columns_and_sparks_own_files_are_no_parts(tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["town"])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-0.parquet.crc").write_bytes(b"crc\0")
    (tmp_path / "_temporary").mkdir()
    FRAME.to_parquet(tmp_path / "_temporary/part-0.parquet")
    header, rows = read(tmp_path)
    assert header == ["mass", "town"]
    assert sorted(rows) == [["1.5", "São Paulo"], ["2", "São Paulo"], ["3", "a/b"], ["4", ""]]


def test_parts_are_joined_by_their_columns_names(tmp_path):
    FRAME[:0].to_parquet(tmp_path / "part-0.parquet")
    FRAME[:2].to_parquet(tmp_path / "part-1.parquet")
    FRAME[["town", "mass"]][2:].to_parquet(tmp_path / "part-2")
    FRAME.to_parquet(whole := tmp_path / "_whole.parquet")
    assert read(tmp_path) == read(whole)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("b.parquet", FRAME[["mass"]].to_parquet(), "b.parquet: of it and a.parquet.*'town'"),
        ("b.parquet", b"", "b.parquet: .*cannot be read as a Parquet file"),
        ("_delta_log", b"", "a Delta table"),
    ],
    ids=["other columns", "damaged", "Delta"],
)
def test_a_folder_that_is_not_one_table_is_refused(tmp_path, name, data, cause):
    FRAME.to_parquet(tmp_path / "a.parquet")
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read(tmp_path)
