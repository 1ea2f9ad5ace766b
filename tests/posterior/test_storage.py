import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import pmjoint as pj

PATIENT = {
    "visits": None,
    "subjects": pj.datasets.pbc()[1][:1],
    "landmark": 0,
    "times": [5],
    "random_seed": 1,
}


def with_record(fit, change):
    record = json.loads(fit.constant_data["pmjoint_record"].to_numpy().astype(np.uint8).tobytes())
    values = np.frombuffer(change(json.dumps(record)).encode(), np.uint8)
    data = fit.constant_data.to_dataset().drop_dims("pmjoint_record_dim_0")
    fit["constant_data"] = data.assign(pmjoint_record=("pmjoint_record_dim_0", values))
    return fit


def test_a_fit_comes_back_whole(fits, tmp_path):
    fit = fits("masked")
    pj.save(fit, tmp_path / "fit.nc")
    xr.testing.assert_equal(pj.load(tmp_path / "fit.nc"), fit)
    pj.save(fit, tmp_path / "fit.nc")  # the file is not held open
    assert [path.name for path in tmp_path.iterdir()] == ["fit.nc"]


def test_a_fit_of_format_1_still_opens_and_gives_the_same_numbers():
    """The file is a short fit of 60 simulated subjects. It must never be regenerated."""
    folder = Path(__file__).with_name("saved")
    fit, expected = (
        pj.load(folder / "format_1.nc"),
        json.loads((folder / "format_1.json").read_text()),
    )
    assert pj.summary(fit, baseline_at="zero")["mean"].to_dict() == pytest.approx(expected["means"])
    assert pj.dic(fit)["dic"] == pytest.approx(expected["dic"])
    # Expected from a dense grid over the effects: the file's own scores are off by up to 0.2.
    again = pj.add_log_likelihood(fit, "sequential").log_likelihood["survival"]
    np.testing.assert_allclose(again.mean(["chain", "draw"]), expected["sequential"], atol=0.003)
    risk = pj.population_incidence(fit, {"x": 0.5, "group": "b"}, times=[4]).mean(["chain", "draw"])
    assert risk.to_numpy().ravel() == pytest.approx(expected["risks"], abs=1e-4)


def test_a_failed_save_leaves_the_old_file(fits, tmp_path):
    fit, path = fits("masked_null"), tmp_path / "fit.nc"
    pj.save(fit, path)
    before = path.read_bytes()
    fit.posterior.attrs["unwritable"] = {"a": None}
    with pytest.raises(pj.StorageError, match="Could not save"):
        pj.save(fit, path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_fit_without_patient_data_predicts_the_same(fits, tmp_path):
    fit, path = fits("masked"), tmp_path / "fit.nc"
    pj.save(fit, path, patient_data=False)
    shared = pj.load(path)
    assert all(312 not in group.sizes.values() for group in shared.subtree)
    assert list(shared.constant_data) == ["pmjoint_record"]
    xr.testing.assert_equal(
        pj.predict_incidence(shared, **PATIENT), pj.predict_incidence(fit, **PATIENT)
    )
    assert pj.summary(shared).equals(pj.summary(fit))
    with pytest.raises(pj.FitError, match="saved without them"):
        pj.cause_probabilities(shared)


def test_damaged_and_foreign_files_are_refused(fits, tmp_path):
    path = tmp_path / "fit.nc"
    with pytest.raises(pj.StorageError, match="no file"):
        pj.load(path)
    pj.save(fits("masked_null"), path)
    whole = path.read_bytes()
    for content in b"", b"id,time\n1,2\n", whole[: len(whole) // 2], whole[:-100]:
        path.write_bytes(content)
        with pytest.raises(pj.StorageError, match="not a whole pmjoint fit"):
            pj.load(path)
    xr.Dataset({"x": ("i", [1.0])}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(pj.StorageError, match="not a whole pmjoint fit"):
        pj.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 3', "Upgrade pmjoint"),
        ("drug + age", "I(__import__('pathlib').Path('ran').touch())", "Cannot open"),
        ('"Piecewise"', '"os.system"', "not defined here"),
        ('"span"', '"spam"', "not a whole pmjoint fit"),
    ],
)
def test_an_edited_record_is_refused_and_runs_nothing(
    fits, tmp_path, monkeypatch, old, new, message
):
    monkeypatch.chdir(tmp_path)
    with_record(fits("masked_null"), lambda text: text.replace(old, new)).to_netcdf(
        "fit.nc", engine="h5netcdf"
    )
    with pytest.raises(pj.StorageError, match=message):
        pj.load("fit.nc")
    assert not Path("ran").exists()
