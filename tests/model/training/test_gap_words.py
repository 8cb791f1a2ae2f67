"""Words like NA, which are gaps in one column and names in another."""

import pytest

from pipit_model.inputs.sheets import Source
from pipit_model.training.gap_words import GapWords
from pipit_model.training.recipe import MLP, TrainingError
from pipit_model.training.table_data import read_table, read_texts
from pipit_server.cli.main import main


def table(words):
    """Ten rows for each word. `size` has a gap that is spelled NA."""
    cells = words.split(",") * 10
    rows = (f"{word},{n % 2},{n % 7 if n else 'NA'},{n % 3}\n" for n, word in enumerate(cells))
    return ("word,kind,size,age\n" + "".join(rows)).encode()


def labels(words, **settled):
    return read_table(table(words), "word", MLP, gap_words=GapWords(**settled)).labels


def categories(words, **settled):
    data = read_table(table(words), "kind", MLP, gap_words=GapWords(**settled))
    column = data.input.columns[0]
    assert data.input.columns[1].type == "number"
    assert data.items[:, : column.width].sum(axis=0).min() >= 10  # each has its rows
    return column.categories


@pytest.mark.parametrize("words", ["AS,EU,NA", "Ca,K,Na", "Ca,Fe3+,Na", "Mild,None", "+,-"])
def test_a_word_that_fits_the_others_is_a_value(words):
    assert labels(words) == labels(f"{words},") == words.split(",")
    assert read_texts(Source(table(words)), "size", "word", MLP)[1].labels == words.split(",")
    assert categories(words) == tuple(words.split(","))
    assert categories(f"{words},") == (*words.split(","), None)


@pytest.mark.parametrize("words", ["0,1,NA", "a,b,NaN", "EU,AS,?", "Gull,Tern," * 5 + "NA"])
def test_any_other_is_a_gap(words):
    assert labels(words) == sorted(set(words.split(",")[:-1]))


def test_a_gap_among_words_needs_no_question():
    assert categories("female,male,NA") == categories("female,male,NA,") == ("female", "male", None)


@pytest.mark.parametrize(
    "words", ["F,M,NA", "APAC,EMEA,NA", "Asia,Europe,NA", "No,Yes,N/A", "EU,AS," * 5 + "NA"]
)
def test_a_label_that_could_be_either_is_asked_about(words):
    *others, word = words.split(",")
    with pytest.raises(TrainingError, match=f"column 'word', .*--gap {word} or --not-gap {word}"):
        labels(words)
    assert labels(words, gaps=[word]) == sorted(set(others))
    assert labels(words, values=[word]) == sorted({*others, word})


def test_a_category_is_asked_about_where_the_answer_changes_what_is_learnt():
    assert categories("F,M,NA") == ("F", "M", None)
    with pytest.raises(TrainingError, match="--gap NA or --not-gap NA"):
        categories("F,M,NA,")
    assert categories("F,M,NA,", gaps=["NA"]) == ("F", "M", None)
    assert categories("F,M,NA,", values=["NA"]) == ("F", "M", "NA", None)


def test_the_gap_is_kept_apart_from_sodium():
    assert categories("Ca,K,Na,NA") == ("Ca", "K", "NA", "Na")
    assert labels("Ca,K,Na,NA", gaps=["NA"]) == ["Ca", "K", "Na"]


def test_the_flags(tmp_path, capsys):
    (tmp_path / "in.csv").write_bytes(table("APAC,EMEA,NA"))
    train = ["train", "mlp", f"{tmp_path}/in.csv", "--label", "word", "--out", f"{tmp_path}/out"]
    for flags, cause in ([], "--not-gap NA"), (["--gap", "EMEA"], "got 'EMEA'"):
        assert main([*train, *flags]) == 1
        assert cause in capsys.readouterr().err
    assert main([*train, "--not-gap", "NA", "--epochs", "1", "--threads", "2"]) == 0
    assert "30 rows in 3 classes" in capsys.readouterr().out
