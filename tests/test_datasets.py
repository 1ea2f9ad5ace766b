import numpy as np
import pandas as pd
import pytest

from pmjoint.data import JointData
from pmjoint.datasets import mask_causes, pbc
from pmjoint.errors import DataError, SpecError


def test_pbc_has_the_published_counts():
    visits, subjects = pbc()
    data = JointData(
        visits, subjects, id="id", time="year", event_time="years", cause="status", censored="alive"
    )
    assert (data.n_subjects, len(data.visit_time)) == (312, 1945)
    assert data.possible(["transplant", "death"]).sum(axis=0).tolist() == [29, 140]
    assert list(subjects["drug"].value_counts(sort=False).items()) == [
        ("placebo", 154),
        ("D-penicillamine", 158),
    ]
    assert subjects["sex"].value_counts(sort=False).tolist() == [36, 276]
    assert data.exit[0] == 400 / 365.25
    assert data.marker("log_bili")[:2] == pytest.approx(np.log([14.5, 21.3]))
    assert np.isnan(data.marker("hepatomegaly")).sum() == 61


def test_masking_hides_a_fraction_of_the_events_and_nothing_else():
    subjects = pbc()[1]
    masked = mask_causes(subjects, 0.25, cause="status", censored="alive", random_seed=1)
    hidden = masked["status"] == "unknown"
    assert hidden.sum() == round(169 / 4)
    assert set(subjects["status"][hidden]) == {"transplant", "death"}
    pd.testing.assert_frame_equal(masked[~hidden], subjects[~hidden])
    pd.testing.assert_frame_equal(subjects, pbc()[1])
    again = mask_causes(subjects, 0.25, cause="status", censored="alive", random_seed=1)
    pd.testing.assert_frame_equal(masked, again)


@pytest.mark.parametrize("dtype", [int, float, "category"])
def test_masking_numbered_causes(dtype):
    subjects = pd.DataFrame({"cause": [0, 1, 2]}, index=[5, 5, 5]).astype(dtype)
    masked = mask_causes(subjects, 1, cause="cause", censored=0, random_seed=0)
    assert masked["cause"].tolist() == [0, "unknown", "unknown"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"fraction": 25}, SpecError, "between 0 and 1"),
        ({"label": "Alive"}, SpecError, "already means censored"),
        ({"cause": "state"}, DataError, "no column 'state'"),
        ({"censored": "censored"}, DataError, "'alive'"),
    ],
)
def test_masking_refuses(change, error, message):
    options = {"fraction": 0.5, "cause": "status", "censored": "alive", "random_seed": 0}
    with pytest.raises(error, match=message):
        mask_causes(pbc()[1], **options | change)
