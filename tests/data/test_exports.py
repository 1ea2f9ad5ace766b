"""What pandas.read_csv makes of ordinary exports: the clean result, or the cause and remedy."""

import io

import pandas as pd
import pytest


def read_csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.mark.parametrize("sep", [";", "\t", "|"])
def test_another_separator(study, sep):
    text = study.long.to_csv(index=False, sep=sep)
    assert f"sep={sep!r}" in study.error(read_csv(text))
    assert study.is_clean(study.read(read_csv(text, sep=sep)))


def test_decimal_commas(study):
    text = study.long.to_csv(index=False, sep=";", decimal=",")
    assert 'decimal=","' in study.error(read_csv(text, sep=";"))
    assert study.is_clean(study.read(read_csv(text, sep=";", decimal=",")))


@pytest.mark.parametrize("title", ["Trial export\n", "Trial export,,,,,,\n,,,,,,\n"])
def test_a_title_above_the_header(study, title):
    assert "skiprows=" in study.error(read_csv(title + study.long.to_csv(index=False)))


def test_headers_in_another_letter_case(study):
    assert "write 'ID', 'EXIT', 'STATUS', 'T'." in study.error(study.long.rename(columns=str.upper))


def test_spaces_after_commas_and_rows_of_commas(study):
    text = study.long.to_csv(index=False).replace(",", ", ") + ",,,,,,\n"
    assert study.is_clean(study.read(read_csv(text)))


def test_a_row_of_totals(study):
    text = study.subjects.to_csv(index=False) + "Total,16.5,,,\n"
    assert "for id Total" in study.error(study.visits, read_csv(text))


def test_two_columns_of_one_name(study):
    doubled = pd.concat([study.subjects, study.subjects[["exit"]]], axis=1)
    assert "2 columns are named 'exit'" in study.error(study.visits, doubled)


def test_what_is_no_table(study):
    assert "pandas.read_csv" in study.error("visits.csv", study.subjects)
    assert "no subjects" in study.error(study.visits, study.subjects[:0])
