"""The metrics on a fit's own predictions."""

import numpy as np
import pandas as pd
import pytest

import pmjoint as pj
from tests.accuracy.known import TRUTH, spec, study
from tests.cases import pbc_data
from tests.fabricate import fit_at

PBC = {"landmark": 5, "horizon": 8}


def test_pbc_agrees_with_jmbayes2(fits):
    # JMbayes2 0.6-5: tvAUC and tvBrier with IPCW weights, for the same model.
    fit, data = fits("value"), pbc_data(one_event=True)
    area, error = pj.auc(fit, data, **PBC).loc["event"], pj.brier(fit, data, **PBC).loc["event"]
    assert area["at_risk"] == 202
    assert area["auc"] == pytest.approx(0.8376, abs=0.03)
    assert error["brier"] == pytest.approx(0.1217, abs=0.01)


def test_a_fit_scores_as_its_own_risks_do(fits):
    fit, data, times = fits("masked"), pbc_data(0.25), np.linspace(5, 8, 21)[1:]
    risks = pj.predict_incidence(
        fit, data, landmark=5, times=times, average=True, draws=400, random_seed=0
    )
    table = risks.sel(cause="death").to_pandas()
    for metric, given in (pj.auc, table[8]), (pj.integrated_brier, table):
        expected = metric(given, data, **PBC, cause="death")
        pd.testing.assert_frame_equal(metric(fit, data, **PBC).loc[["death"]], expected, rtol=1e-4)


def test_held_out_subjects_are_calibrated_and_ranked_as_well_as_by_the_truth():
    training, held_out = study(2_000, 1).data, study(15_000, 2).data
    model = pj.build_model(spec(), training)
    fit = pj.sample(model, random_seed=1, progressbar=False, cores=1, log_likelihood=False)
    truth, at = fit_at(spec(), training, TRUTH, draws=200), {"landmark": 2, "horizon": 5}
    areas = [pj.auc(source, held_out, **at, bootstrap=0)["auc"] for source in (fit, truth)]
    assert (areas[1] > 0.65).all()
    assert areas[0].tolist() == pytest.approx(areas[1].tolist(), abs=0.02)
    fitted, true = (
        pj.calibration(source, held_out, **at, bootstrap=200) for source in (fit, truth)
    )
    errors = (true["upper"] - true["lower"]) / (2 * 1.96)
    assert (abs(true["observed"] - true["predicted"]) < 3 * errors).all()
    # The fit has an error of its own, which its draws measure.
    some = held_out.subset(np.flatnonzero(held_out.exit > 2)[:400])
    risks = [
        pj.predict_incidence(s, some, landmark=2, times=[5], draws=200, random_seed=1).mean(
            "subject"
        )
        for s in (fit, truth)
    ]
    gaps = risks[0].mean(["chain", "draw"]) - risks[1].mean(["chain", "draw"])
    assert (abs(gaps) < 3 * risks[0].std(["chain", "draw"])).all()
    assert np.corrcoef(fitted["predicted"], true["predicted"])[0, 1] > 0.98
