"""What a wrong sensitivity costs: five models, fitted to cohorts whose biopsies find 75%.

The design is that of Yang et al., "A Bayesian Joint Modelling for Misclassified Interval-censoring
and Competing Risks", which has 200 replicates. Stop it at any time: the same command resumes.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt

import mcicjm as jm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replicates", type=int, default=10)
parser.add_argument("--subjects", type=int, default=500)
parser.add_argument("--draws", type=int, default=1000)
parser.add_argument("--tune", type=int, default=200)
parser.add_argument("--chains", type=int, default=4)
parser.add_argument("--target-accept", type=float, help="by default, as in fit")
parser.add_argument("--max-r-hat", type=float, default=1.05, help="above it, a fit has failed")
parser.add_argument("--workers", type=int, help="by default, one per processor")
parser.add_argument("--output", type=Path, default=Path("output/simulation_study"))
options = parser.parse_args()


def with_prior(lower: float, upper: float) -> jm.JointModel:
    """As in the paper, a model that estimates the sensitivity has five baseline coefficients."""
    model = jm.datasets.surveillance_model(jm.Prior("Uniform", lower=lower, upper=upper))
    events = {n: replace(e, baseline=replace(e.baseline, df=5)) for n, e in model.events.items()}
    return replace(model, events=events)


models = {f"{value:.0%}": jm.datasets.surveillance_model(value) for value in (1.0, 0.75, 0.6)}
models |= {"Uniform(0.6, 0.9)": with_prior(0.6, 0.9), "Uniform(0.5, 0.8)": with_prior(0.5, 0.8)}
truth = jm.datasets.surveillance_truth(0.75)

study = jm.simulation_study(
    partial(jm.datasets.simulate_surveillance, options.subjects, 0.75),
    truth,
    models,
    options.replicates,
    folder=options.output / "fits",
    times=[1, 2, 3, 4, 6, 8],
    max_r_hat=options.max_r_hat,
    workers=options.workers,
    draws=options.draws,
    tune=options.tune,
    chains=options.chains,
    target_accept=options.target_accept,
)

summary, terms = study.summary(), list(jm.hazard_ratios(truth).index)
print(study.counts().round().to_string(), end="\n\n")
study.counts().to_csv(options.output / "counts.csv")
summary.to_csv(options.output / "summary.csv")
study.baseline_summary().to_csv(options.output / "baselines.csv")
if summary.empty:
    raise SystemExit("Every fit failed. Use more --draws.")
for measure, title in {"mse": "Mean squared error", "coverage": "Coverage"}.items():
    print(title, summary[measure].unstack("model").loc[terms].round(3).to_string(), "", sep="\n")

figure, axes = plt.subplots(2, 1, figsize=(11, 8), layout="constrained")
jm.plots.study_estimates(study, "relative_bias", terms=terms, ax=axes[0])
jm.plots.study_estimates(study, "width", terms=terms, ax=axes[1])
figure.savefig(options.output / "coefficients.png", dpi=120)

figure, axes = plt.subplots(2, 2, figsize=(13, 8), layout="constrained")
jm.plots.study_baselines(study, "bias", ax=axes[0])
jm.plots.study_baselines(study, "width", ax=axes[1])
figure.savefig(options.output / "baselines.png", dpi=120)

ax = jm.plots.study_coverage(study, terms=[*terms, ("psa", "sigma")])
ax.figure.savefig(options.output / "coverage.png", dpi=120)
print(f"Tables and plots are in {options.output.resolve()}")
