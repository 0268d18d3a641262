"""Scores of subjects that a fit has not seen: new cohorts, K folds, and exact refits."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special

from mcicjm.data import Cohort
from mcicjm.data.rearranging import unquestioned
from mcicjm.design import Design
from mcicjm.design.wild import refuse_wild_values
from mcicjm.errors import ConvergenceWarning, DataError, InputError, ModelError, first_few
from mcicjm.evaluation.runner import check_fit_options, run_many
from mcicjm.evaluation.scores.comparison import standard_error
from mcicjm.evaluation.scores.marginal import Marginal
from mcicjm.evaluation.scores.outcomes import Part, Scored, require_same_outcomes, scored_outcomes
from mcicjm.evaluation.scores.risks import score_exams
from mcicjm.evaluation.scores.scoring import Kind, Request, Weights
from mcicjm.evaluation.scores.stacking import Stack
from mcicjm.fits.format import SUBJECTS, design_of, id_coordinate
from mcicjm.model import JointModel
from mcicjm.runtime import TURN
from mcicjm.spec.seeds import generator, whole_seed

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData


def _log_mean(marginal: Marginal, whole: list[Scored], rows: Any = slice(None)) -> np.ndarray:
    """The scores of these rows of a cohort whose outcomes are ``whole``."""
    # Whether a transform has a Jacobian depends on the readings, so the whole cohort decides.
    pairs = zip(whole, marginal.outcomes, strict=True)
    shift = sum(scored.log_jacobian[rows] - own.log_jacobian for scored, own in pairs)
    return special.logsumexp(marginal.values, axis=0, b=1 / len(marginal.values)) + shift


def _elpd(pointwise: np.ndarray, cohort: Cohort, draws: int, folds: int, outcomes: Any) -> Any:
    from arviz_stats.utils import ELPDDataLOOKFold

    result: Any = ELPDDataLOOKFold(
        elpd=float(pointwise.sum()),
        se=standard_error(pointwise),
        p=np.nan,
        n_samples=draws,
        n_data_points=len(cohort),
        scale="log",
        warning=False,
        good_k=np.nan,
        elpd_i=xr.DataArray(pointwise, {"subject": id_coordinate(cohort.ids)}),
        n_folds=folds,
    )
    # Noise in the likelihoods averages out here, as it does not in their reciprocals.
    result.outcomes, result.integration_error = outcomes, 0.0
    return result


def held_out_score(
    idata: xr.DataTree,
    cohort: Cohort,
    *,
    part: Part = "all",
    draws: int | None = 1000,
    samples: int | None = None,
    random_seed: int | None = 0,
) -> ELPDData:
    """The log predictive density of subjects that the fit has not seen, for ``compare``.

    The options are those of ``with_log_likelihood``. The result has ``elpd``, ``se`` and
    ``elpd_i``, as ArviZ gives them for one fold of a cross-validation.
    """
    marginal = Marginal.of(idata, cohort, part, draws, samples, random_seed)
    pointwise = _log_mean(marginal, marginal.outcomes)
    return _elpd(pointwise, cohort, len(marginal.values), 1, marginal.outcomes)


def _fit_without(
    model: JointModel, cohort: Cohort, item: tuple[str, np.ndarray, int], **fit_options: Any
) -> xr.DataTree:
    label, left_out, seed = item
    rest = cohort.take(np.delete(np.arange(len(cohort)), left_out))
    try:
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always", ConvergenceWarning)
            idata = model.fit(rest, random_seed=seed, **fit_options)
    except InputError as error:
        raise type(error)(*(f"Without {label}: {p}" for p in error.problems)) from None
    for found in heard:
        warnings.warn(f"Without {label}: {found.message}", found.category, stacklevel=1)
    # The random effects are most of a fit's size, and say nothing of those left out.
    return idata.drop_nodes(SUBJECTS, errors="ignore")


def _require_scorable(model: JointModel, cohort: Cohort, label: str, left_out: np.ndarray) -> None:
    """Refuse, before any fit, subjects that a fit of the others could not score."""
    rest = cohort.take(np.delete(np.arange(len(cohort)), left_out))
    with TURN, warnings.catch_warnings(action="ignore"):  # the fit and the scores give their own
        try:
            design, _ = Design.learn(model, rest)
        except InputError as error:
            raise type(error)(*(f"Without {label}: {p}" for p in error.problems)) from None
        table = design.table(design.conform(cohort.take(left_out))).cases()
    for factor in design.factors():
        try:
            if factor.is_category and factor.per_case:
                factor.codes(table)
        except DataError:
            raise DataError(
                f"A fit without {label} could not score it: it has a level of {factor.code!r} "
                "that no other subject has. If the folds are those levels, as with strata(centre) "
                'and folds="centre", drop the term to judge the model at a new centre, or give '
                "folds a number to judge it at these centres. A rare level can join another."
            ) from None


def _refit(
    model: JointModel,
    cohort: Cohort,
    left_out: dict[str, np.ndarray],
    rng: np.random.Generator,
    workers: int | None,
    progress: bool,
    fit_options: dict[str, Any],
) -> list[xr.DataTree]:
    check_fit_options(model, fit_options)
    for label, own in left_out.items():
        _require_scorable(model, cohort, label, own)
    items = [(label, own, whole_seed(rng)) for label, own in left_out.items()]
    # A value that the whole cohort makes ordinary must not stop the fit of a part.
    refuse_wild_values(*Design.learn(model, cohort), fitted=True)
    task = functools.partial(_fit_without, model, unquestioned(cohort))
    counted = "refits" if progress else None
    return run_many(task, items, workers=workers, counted=counted, **fit_options)


def _learn(model: JointModel, cohort: Cohort) -> tuple[Design, Cohort]:
    if not isinstance(model, JointModel):
        raise ModelError(f"Expected a JointModel to refit, not a {type(model).__name__}.")
    return Design.learn(model, cohort)


def refit_loo(
    result: Any,
    model: JointModel,
    cohort: Cohort,
    *,
    ids: Any = None,
    max_fits: int = 20,
    workers: int | None = None,
    random_seed: int | None = 0,
    progress: bool = True,
    **fit_options: Any,
) -> ELPDData:
    """A result of ``loo`` in which doubtful subjects are scored by a fit made without them.

    Parameters
    ----------
    result, model, cohort
        What ``loo`` returned, and the model and the cohort that were fitted.
    ids
        The subjects to leave out in turn. By default, those whose Pareto k is too high.
    max_fits
        More refits than this are refused.
    workers, random_seed, progress, **fit_options
        As for ``cross_validate``.

    Returns
    -------
    arviz.ELPDData
        A copy, in which those subjects have their exact ``elpd_i``, and a Pareto k of 0.
    """
    if not hasattr(result, "criteria"):
        raise ModelError("Expected what mcicjm's loo returned, and then the model and the cohort.")
    design, fitted = _learn(model, cohort)
    if any(getattr(model, name) != value for name, value in vars(result.model).items()):
        raise ModelError("This is not the model that loo was given a fit of. Give that model.")
    outcomes = scored_outcomes(design, fitted, 1.0, result.part)
    require_same_outcomes({"the result": result.outcomes, "this cohort": outcomes})
    doubtful = result.pareto_k.to_numpy() > result.good_k
    chosen = np.flatnonzero(doubtful if ids is None else cohort.ids.isin(cohort.select(ids).ids))
    if len(chosen) > max_fits:
        raise ModelError(
            f"That would take {len(chosen)} fits. Raise max_fits=, or use cross_validate."
        )
    left_out = {f"id {first_few(cohort.ids[[k]])}": np.array([k]) for k in chosen}
    fits = _refit(model, cohort, left_out, generator(random_seed), workers, progress, fit_options)

    new = copy.deepcopy(result)
    for k, fit in zip(chosen, fits, strict=True):
        marginal = Marginal.of(fit, cohort.take(k), result.part, None, None, random_seed)
        new.elpd_i[k], new.pareto_k[k] = _log_mean(marginal, outcomes, k)[0], 0.0
    new.elpd, new.se = float(new.elpd_i.sum()), standard_error(new.elpd_i)
    new.p, new.warning = result.p + result.elpd - new.elpd, bool((new.pareto_k > new.good_k).any())
    new.criteria.loc["looic"] = [-2 * new.elpd, 2 * new.se, new.p]
    return new


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation:
    """A model fitted without each fold in turn. Every subject is scored by the fit that lacks it.

    Attributes
    ----------
    cohort : Cohort
    folds : pandas.Series
        Each subject's fold, by id, counted from 0.
    fits : list of xarray.DataTree
        The fit without each fold.
    """

    cohort: Cohort
    folds: pd.Series
    fits: Sequence[xr.DataTree]

    def __repr__(self) -> str:
        return f"CrossValidation of {len(self.cohort)} subjects in {len(self.fits)} folds"

    def held_out(self) -> Iterator[tuple[xr.DataTree, Cohort]]:
        """Each fit, with the subjects that it has not seen."""
        for fold, fit in enumerate(self.fits):
            yield fit, self.cohort.take(np.flatnonzero(self.folds == fold))

    def elpd(
        self,
        *,
        part: Part = "all",
        draws: int | None = 1000,
        samples: int | None = None,
        random_seed: int | None = 0,
    ) -> ELPDData:
        """The log predictive density, for ``compare``. See ``held_out_score``."""
        design = design_of(self.fits[0])
        outcomes = scored_outcomes(design, design.conform(self.cohort), 1.0, part)
        pointwise = np.empty(len(self.cohort))
        for fold, (fit, own) in enumerate(self.held_out()):
            marginal = Marginal.of(fit, own, part, draws, samples, random_seed)
            rows = np.flatnonzero(self.folds == fold)
            pointwise[rows] = _log_mean(marginal, outcomes, rows)
        return _elpd(pointwise, self.cohort, len(marginal.values), len(self.fits), outcomes)

    def score_risks(
        self,
        landmark: ArrayLike,
        times: ArrayLike | None = None,
        *,
        horizons: ArrayLike | None = None,
        kind: Kind = "first",
        visits: ArrayLike | None = None,
        weights: Weights = None,
        censoring: str | Sequence[str] | None = None,
        draws: int | None = 200,
        samples: int | None = None,
        random_seed: int | None = 0,
    ) -> pd.DataFrame:
        """The table of ``score_risks``, with a column ``fold``. Cases are found for all at once."""
        options = draws, samples, random_seed
        request = Request(landmark, times, horizons, kind, visits, weights, censoring, options)
        return request.table(list(self.held_out()))

    def score_exams(
        self, *, draws: int | None = 200, samples: int | None = None, random_seed: int | None = 0
    ) -> pd.DataFrame:
        """The table of ``score_exams``, with a column ``fold``."""
        options = {"draws": draws, "samples": samples, "random_seed": random_seed}
        some = len(self.cohort.exam_time) > 0
        return _pooled(
            [
                pd.DataFrame()
                if some and not len(own.exam_time)
                else score_exams(fit, own, **options)
                for fit, own in self.held_out()
            ]
        )

    @staticmethod
    def stack(
        validations: Mapping[Any, CrossValidation],
        landmark: ArrayLike,
        times: ArrayLike | None = None,
        *,
        horizons: ArrayLike | None = None,
        censoring: str | Sequence[str] | None = None,
        draws: int | None = 200,
        samples: int | None = None,
        random_seed: int | None = 0,
    ) -> Stack:
        """The weighted mean of several models' risks with the best cross-validated Brier score.

        Parameters
        ----------
        validations
            By name, the cross-validations of two or more models of the same events, on the same
            cohort and folds.
        landmark, times, horizons, censoring, draws, samples, random_seed
            As for ``score_risks``. Each landmark and time gets its own weights.

        Returns
        -------
        Stack
            Its ``weights`` have a column per model, and ``scores`` is its own cross-validated
            table. Given a dict of the models' fits to the whole cohort, ``predict_risk(fits,
            cohort)`` and ``score_risks(fits, cohort)`` apply it to other subjects.

        Examples
        --------
        >>> CrossValidation.stack({"value": a, "slope": b}, 2, horizons=3)  # doctest: +SKIP
        """
        given = list(validations.values()) if isinstance(validations, Mapping) else []
        if len(given) < 2 or not all(isinstance(one, CrossValidation) for one in given):
            raise ModelError("Give a dict of two or more results of cross_validate, by name.")
        if not all(one.folds.equals(given[0].folds) for one in given):
            raise ModelError(
                "The cross-validations differ in their subjects or folds. Give each call of "
                "cross_validate the same cohort, folds= and random_seed=."
            )
        options: dict[str, Any] = {"draws": draws, "samples": samples, "random_seed": random_seed}
        options |= {"horizons": horizons, "censoring": censoring}
        return Stack.of(
            {name: one.score_risks(landmark, times, **options) for name, one in validations.items()}
        )


def _pooled(tables: list[pd.DataFrame]) -> pd.DataFrame:
    marked = [table.assign(fold=fold) for fold, table in enumerate(tables) if len(table)]
    return pd.concat(marked or tables, ignore_index=True)


def assign_folds(cohort: Cohort, folds: int | str, rng: np.random.Generator) -> np.ndarray:
    """Each subject's fold. Random folds get equal shares of every status."""
    if isinstance(folds, str):
        codes = pd.factorize(cohort.column("subjects", folds), sort=True)[0]
        if (codes < 0).any() or not 1 <= codes.max() < 100:
            raise DataError(f"To give the folds, {folds!r} needs 2 to 100 values, and no gaps.")
        return codes
    if not isinstance(folds, Integral) or not 2 <= folds <= len(cohort):
        raise ModelError(
            f"folds must be a column of subjects, or a whole number from 2 to {len(cohort)}, "
            f"not {folds!r}."
        )
    status = np.zeros(len(cohort)) if cohort.status is None else pd.factorize(cohort.status)[0]
    return np.lexsort((rng.random(len(cohort)), status)).argsort() % folds


def cross_validate(
    model: JointModel,
    cohort: Cohort,
    folds: int | str = 5,
    *,
    workers: int | None = None,
    random_seed: int | None = 0,
    progress: bool = True,
    **fit_options: Any,
) -> CrossValidation:
    """Fit the model without each fold of subjects in turn. Knots and priors are learnt anew.

    Parameters
    ----------
    model, cohort
        As for ``JointModel.fit``.
    folds
        How many folds to draw, each with its share of every status. Or else a column of `subjects`
        with each one's fold, such as its centre.
    workers
        How many fits run at once. By default, one per processor. It does not affect the result.
    random_seed
        Sets the folds and the fits. By default it is fixed, so that models share their folds.
    progress
        Whether to log a line as each fit ends.
    **fit_options
        For ``JointModel.fit``.

    Examples
    --------
    >>> validation = cross_validate(model, cohort)  # doctest: +SKIP
    >>> accuracy(validation.score_risks(landmark=2, times=[5]))  # doctest: +SKIP
    """
    _learn(model, cohort)
    rng = generator(random_seed)
    assigned = assign_folds(cohort, folds, rng)
    left_out = {f"fold {k}": np.flatnonzero(assigned == k) for k in range(assigned.max() + 1)}
    fits = _refit(model, cohort, left_out, rng, workers, progress, fit_options)
    return CrossValidation(cohort, pd.Series(assigned, cohort.ids, name="fold"), fits)
