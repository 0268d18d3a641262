"""PSA, raised alkaline phosphatase and death, tied together by one pair of random effects.

PSA has a random intercept and slope. The binary marker borrows both through loadings, and the
Weibull hazard depends on both and on a frailty. Platelets and bilirubin are covariates that change
between visits and are often missing, so the fit models them too. The data are simulated.
"""

import numpy as np
import pandas as pd

import mcicjm as jm

laboratory = "log(platelets) + log(bilirubin)"
model = jm.JointModel(
    markers={
        "psa": jm.Marker(f"log(psa) ~ time + age_c + {laboratory}", random="time"),
        "alp": jm.Marker(
            f"alp_raised ~ time + {laboratory}", random=jm.Shared("psa"), family=jm.Bernoulli()
        ),
    },
    events={"death": jm.Event("age_c + random(psa)", baseline=jm.Weibull(), frailty=True)},
    missing={"platelets": jm.Covariate("time"), "bilirubin": jm.Covariate("age_c")},
)

# Platelets and bilirubin are in multiples of a typical value, and age_c is in decades from 70.
parameters = {
    ("psa", "Intercept"): 2.0,
    ("psa", "time"): 0.3,
    ("psa", "age_c"): 0.2,
    ("psa", "log(platelets)"): 0.5,
    ("psa", "log(bilirubin)"): -0.3,
    ("psa", "sigma"): 0.4,
    ("alp", "Intercept"): -0.8,
    ("alp", "time"): 0.4,
    ("alp", "log(platelets)"): -0.7,
    ("alp", "log(bilirubin)"): 0.8,
    ("alp", "loading[Intercept]"): 0.9,
    ("alp", "loading[time]"): 1.5,
    ("death", "age_c"): 0.4,
    ("death", "random(psa)[Intercept]"): 0.6,
    ("death", "random(psa)[time]"): 1.2,
    ("death", "log_rate"): -2.2,
    ("death", "shape"): 1.4,
    ("p(platelets)", "Intercept"): 0.0,
    ("p(platelets)", "time"): -0.05,
    ("p(platelets)", "sigma"): 0.2,
    ("p(bilirubin)", "Intercept"): 0.0,
    ("p(bilirubin)", "age_c"): 0.1,
    ("p(bilirubin)", "sigma"): 0.3,
    ("random", "sd[psa:Intercept]"): 1.0,
    ("random", "sd[psa:time]"): 0.4,
    ("random", "corr[psa:Intercept, psa:time]"): 0.2,
    ("random", "sd[p(platelets):Intercept]"): 0.3,
    ("random", "sd[p(bilirubin):Intercept]"): 0.4,
    ("random", "sd[death:frailty]"): 0.4,
}

rng = np.random.default_rng(1)
subjects = pd.DataFrame({"id": range(300), "age_c": rng.normal(0, 0.8, 300)})
# A few visits tell the model which covariates are numbers that change over time.
template = pd.DataFrame(
    {"id": 0, "time": [0, 1, 2], "platelets": [1, 2, 3], "bilirubin": [1, 2, 3]}
)
truth = model.at(parameters, jm.Cohort(subjects, template, unit="years"))
complete, _ = jm.simulate(
    truth,
    subjects,
    visits=np.arange(0, 4.1, 0.5),
    censoring=rng.uniform(2, 5, 300),
    random_seed=rng,
)

# Blood tests are skipped more often while PSA is low: missing at random, but not completely.
visits = complete.measurements
skipped = np.where(visits["psa"] < visits["psa"].median(), 0.35, 0.15)
for test in ("platelets", "bilirubin"):
    visits.loc[rng.random(len(visits)) < skipped, test] = np.nan
    print(f"{test} is missing at {visits[test].isna().sum()} of {len(visits)} visits")
cohort = jm.Cohort(complete.subjects, visits, unit="years")
print(cohort, end="\n\n")

idata = model.fit(cohort, random_seed=1)

table = jm.summary(idata)[["mean", "lower", "upper", "ess_bulk", "r_hat"]]
table.insert(0, "truth", jm.summary(truth)["mean"])
print(table.round(3).round({"ess_bulk": 0}).to_string())
covered = table["truth"].between(table["lower"], table["upper"])
print(f"\n{covered.sum()} of the {len(table)} 95% intervals cover the truth.")
