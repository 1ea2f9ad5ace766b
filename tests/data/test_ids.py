import numpy as np
import pandas as pd
import polars as pl
import pytest

from pmjoint.data import label_key, label_of, some


def relabel(study, visits, subjects):
    study.visits["id"] = study.visits["id"].map(visits)
    study.subjects["id"] = study.subjects["id"].map(subjects)


@pytest.mark.parametrize(
    ("visits", "subjects", "first"),
    [
        (int, "{:03}".format, "001"),
        ("{:03}".format, int, 1),
        ("p{:02} ".format, "P{:02}".format, "P01"),
        (lambda i: str(2**53 + i), lambda i: 2**53 + i, 2**53 + 1),
        (lambda i: 10**30 + i, lambda i: str(10**30 + i), str(10**30 + 1)),
    ],
)
def test_ids_join_across_spellings(study, visits, subjects, first):
    relabel(study, visits, subjects)
    data = study.read()
    assert study.is_clean(data)
    assert data.ids.tolist()[0] == first


def test_long_polars_ids_stay_exact_beside_an_empty_row(study):
    relabel(study, lambda i: 2**53 + i, lambda i: 2**53 + i)
    subjects = pl.DataFrame({k: [*v, None] for k, v in study.subjects.to_dict("list").items()})
    assert study.is_clean(study.read(study.visits, subjects))


@pytest.mark.parametrize("twins", [("007", "7"), ("a1", "A1")])
def test_ids_that_may_be_one_subject_are_neither_merged_nor_split(study, twins):
    study.subjects["id"] = [*twins, "x", "y", "z"]
    message = study.error(None, study.subjects)
    assert "letter case or leading zeros" in message
    assert all(repr(twin) in message for twin in twins)


def test_float_ids_that_lost_digits(study):
    relabel(study, lambda i: 2.0**60 + i, lambda i: 2.0**60 + i)
    assert "dtype={'id': str}" in study.error()


def test_visits_of_an_unlisted_subject(study):
    assert "lacks: 1, 2." in study.error(study.visits, study.subjects[2:])


def test_a_blank_id(study):
    study.visits["id"] = study.visits["id"].mask(study.visits.index == 4)
    assert "'id' of the visits is blank in row 4" in study.error()


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1, "1"),
        (1.0, "1"),
        ("1.0", "1"),
        (np.float32(1.5), "1.5"),
        (np.True_, "True"),
        (" High  grade ", "High grade"),
        ("007", "007"),
        ("1.10", "1.10"),
        (pd.NA, ""),
    ],
)
def test_label_of(value, text):
    assert label_of(value) == text


def test_label_key():
    assert label_key("De\u0301cès ") == label_key("DÉCÈS")
    assert label_key(False) == label_key(0) != label_key(True)


def test_some():
    assert some(np.array([3, 3, 17, 40])) == "3, 17, 40"
    assert some([3, 17, 40, *range(100, 112)]) == "3, 17, 40 and 12 more"
