"""The onset of ascites in primary biliary cholangitis, which visits find late or miss.

Real data: bilirubin is the marker, and death and transplant compete with the onset. The first
fit stops at the first positive visit. The second lets ascites be present at entry, and lets it
change the hazards of death and transplant.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import mcicjm as jm

SENSITIVITY = 0.6

subjects, visits = jm.datasets.load_pbc()
exams = visits[["id", "time", "ascites"]]
everyone = jm.Cohort(subjects, visits, exams, result="ascites", missing_result="skip", unit="years")
at_entry = exams.query("time == 0 and ascites == 1")["id"]
incident = everyone.select(everyone.ids.difference(at_entry)).stop_at_first_positive("ascites")

print(f"""\
Skipped {exams["ascites"].isna().sum()} visits with no result for ascites.
Excluded {len(at_entry)} patients positive at day 0, which leaves {len(incident)}.
Stopped {(incident.status == "ascites").sum()} records at their first positive visit.

The first fit assumes that:
- a visit finds existing ascites with probability {SENSITIVITY}, and never finds it falsely;
- ascites never goes away, although diuretics can clear it;
- ascites that has not been found leaves the hazards of death and transplant unchanged.
Both fits take the skipped results to be missing at random, although most are from last visits.
""")

markers = {"bili": jm.Marker("log(bili) ~ time", random="time")}
terms = "age_c + value(bili)"
first = jm.JointModel(
    markers,
    events={
        "ascites": jm.HiddenEvent(terms, sensitivity=SENSITIVITY),
        "death": jm.Event(terms),
        "transplant": jm.Event(terms),
    },
).fit(incident, random_seed=1)

print(f"The second fit drops the third assumption, and keeps all {len(everyone)} whole records.")
second = jm.JointModel(
    markers,
    events={
        "ascites": jm.HiddenEvent(
            terms,
            sensitivity=SENSITIVITY,
            prevalence=jm.Prior("Beta", alpha=1, beta=4),
            after_positive="continue",
        ),
        "death": jm.Event(f"{terms} + onset(ascites)"),
        "transplant": jm.Event(f"{terms} + onset(ascites)"),
    },
).fit(everyone, random_seed=1)

fits = {"first positive": first, "onset and prevalence": second}
per = {"value(bili)": np.log(2)}
ratios = {name: jm.hazard_ratios(fit, per=per).drop(columns="per") for name, fit in fits.items()}
print("\nHazard ratios, per ten years of age and per doubling of bilirubin:")
print(pd.concat(ratios, axis=1).sort_index().round(2).to_string(na_rep=""))
print("\nAscites at entry:")
print(jm.summary(second).loc[[("ascites", "prevalence")], ["mean", "lower", "upper"]].round(3))

output = Path("output")
output.mkdir(exist_ok=True)
figure, axes = plt.subplots(2, 2, figsize=(13, 10), layout="constrained")
jm.plots.exams(incident, ax=axes[0, 0])
jm.plots.observed_incidence(incident, ax=axes[0, 1])
times = np.linspace(0, 12, 61)
jm.plots.baseline_hazard(fits, {"age_c": 0}, times, event="ascites", ax=axes[1, 0])
jm.plots.forest(fits, per=per, ax=axes[1, 1])
figure.savefig(output / "pbc_ascites.png", dpi=120)
print(f"\nPlots are in {output.resolve()}")
