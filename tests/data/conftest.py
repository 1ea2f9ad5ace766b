import numpy as np
import pandas as pd
import pytest

from pmjoint.data import JointData
from pmjoint.errors import DataError


class Study:
    """Five subjects, one without visits, and what reading them must give."""

    def __init__(self):
        self.subjects = pd.DataFrame(
            {
                "id": [1, 2, 7, 10, 30],
                "exit": [4.0, 2.5, 3.0, 6.0, 1.0],
                "status": ["alive", "death", "relapse", "unknown", "death"],
                "age": [61.5, 48.0, 70.25, 55.0, 66.0],
                "sex": ["male", "female", "female", "male", "female"],
            }
        )
        self.visits = pd.DataFrame(
            {
                "id": [1, 1, 1, 2, 2, 7, 10, 10],
                "t": [0.0, 1.0, 4.0, -0.5, 2.0, 0.0, 0.0, 3.0],
                "y": [1.5, np.nan, 2.5, 0.25, 0.75, 3.0, 4.0, 5.0],
            }
        )

    @property
    def long(self):
        return self.subjects.merge(self.visits, how="left", on="id")

    def read(self, *tables, **changes):
        options = dict(
            id="id",
            time="t",
            event_time="exit",
            cause="status",
            censored="alive",
            unknown="unknown",
        )
        return JointData(*(tables or (self.visits, self.subjects)), **options | changes)

    def error(self, *tables, **changes):
        with pytest.raises(DataError) as caught:
            self.read(*tables, **changes)
        return str(caught.value)

    @staticmethod
    def is_clean(data, causes=("death", "relapse"), names=("y", "age", "sex")):
        marker, age, sex = names
        covariates = data.subject_covariates([age, sex])
        assert data.visit_subject.tolist() == [0, 0, 0, 1, 1, 2, 3, 3]
        assert data.visit_time.tolist() == [0, 1, 4, -0.5, 2, 0, 0, 3]
        assert data.exit.tolist() == [4, 2.5, 3, 6, 1]
        np.testing.assert_array_equal(data.marker(marker), [1.5, np.nan, 2.5, 0.25, 0.75, 3, 4, 5])
        assert data.possible(causes).tolist() == [[0, 0], [1, 0], [0, 1], [1, 1], [1, 0]]
        assert covariates[age].tolist() == [61.5, 48, 70.25, 55, 66]
        assert covariates[sex].tolist() == ["male", "female", "female", "male", "female"]
        assert covariates[sex].cat.categories.tolist() == ["female", "male"]
        return True


@pytest.fixture
def study():
    return Study()


@pytest.fixture(scope="session")
def new_study():
    """For property tests, which need a fresh study for each example."""
    return Study
