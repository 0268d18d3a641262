"""``JointModel``, the front of the library."""

from __future__ import annotations

import html
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from mcicjm.data import Cohort
from mcicjm.design import Arrays, Design, make_arrays, plan_priors
from mcicjm.design.assembly import parse_formulas
from mcicjm.design.between_visits import refuse_steps_of_time
from mcicjm.design.endpoints import guard
from mcicjm.design.outline import outline
from mcicjm.design.parameters import PriorPlan, prior_frame
from mcicjm.design.separation import warn_of_separation
from mcicjm.design.wild import refuse_wild_values, warn_of_clocks
from mcicjm.errors import ModelError, Problems, suggest
from mcicjm.fits.chosen import fit_at
from mcicjm.runtime import TURN
from mcicjm.spec import Description
from mcicjm.spec.base import is_number, to_plain
from mcicjm.spec.seeds import whole_seed

if TYPE_CHECKING:
    import pymc as pm


@dataclass(frozen=True, repr=False)
class JointModel(Description):
    """A joint model of markers and events. It holds no data, and never changes.

    Parameters
    ----------
    markers : dict of Marker
        By the name that terms such as ``value(psa)`` use.
    events : dict of Event or HiddenEvent
        By the name that the cohort's status uses. At most one is hidden.
    endpoints : dict of Threshold
        Endpoints that are rules on a marker's readings, by the name that the status uses. The
        readings determine them, so they get no hazard.
    priors : dict of Prior
        Replacements for default priors, keyed like the rows of ``prior_table``.
    correlated : bool or list of lists of str
        Whether different markers' random effects are correlated: all, none, or within each list.
    missing : "refuse", "model" or dict of Covariate
        What to do with gaps in covariates. A dict models them too, and replaces the default
        model of each covariate that it names.
    selection : bool
        Whether subjects who enter late are survivors: they are in the cohort only because they had
        no event between the earliest entry and their own. Give False if entry is when a subject's
        risk begins, as for patients enrolled at diagnosis and followed in calendar time.

    Examples
    --------
    >>> import mcicjm as jm
    >>> model = jm.JointModel(
    ...     markers={"psa": jm.Marker("log2_psa ~ time + age", random="time")},
    ...     events={
    ...         "progression": jm.HiddenEvent("value(psa)", sensitivity=0.75),
    ...         "treatment": jm.Event("value(psa)"),
    ...     },
    ... )
    """

    def check(self) -> None:
        super().check()
        parse_formulas(self)

    def __repr__(self) -> str:
        lines = ["JointModel"]
        for title, rows in outline(self).items():
            width = max(len(name) for name, _ in rows)
            lines += [f"{title}:", *(f"  {name:{width}}  {text}" for name, text in rows)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align: left"{2}>{1}</{0}>'.format
        rows = []
        for title, entries in outline(self).items():
            rows.append(cell("th", html.escape(title), ' colspan="2"'))
            rows += ["".join(cell("td", html.escape(text), "") for text in row) for row in entries]
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>'

    def _prepare(self, cohort: Cohort) -> tuple[Arrays, PriorPlan]:
        to_plain(self)  # which refuses a class that has been defined again
        with TURN:  # pandas swaps the warning filters
            design, cohort = Design.learn(self, cohort)
            arrays, problems = make_arrays(design, cohort), Problems()
            with problems.collect():
                refuse_wild_values(design, cohort, fitted=True)
            with problems.collect():
                refuse_steps_of_time(design, cohort)
            with problems.collect():
                plan = plan_priors(arrays)
            with problems.collect():
                guard(design, cohort)
            problems.raise_any()
            for response in design.responses.values():
                response.warn_of_piles(design.markers[response.marker].family, cohort)
            warn_of_separation(arrays)
            warn_of_clocks(design, cohort)
        return arrays, plan

    def prior_table(self, cohort: Cohort) -> pd.DataFrame:
        """Every prior that a fit to this cohort would use, indexed by the keys of ``priors=``.

        It makes all the checks of ``fit``, and compiles nothing.
        """
        arrays, plan = self._prepare(cohort)

        from mcicjm.inference import priors

        priors.check_plan(plan, arrays.design)
        return prior_frame(plan.rows())

    def fit(
        self,
        cohort: Cohort,
        *,
        draws: int = 1000,
        tune: int = 200,
        chains: int = 4,
        cores: int | None = None,
        random_seed: int | np.random.Generator | None = None,
        target_accept: float | None = None,
        progress: bool = True,
        extend: Callable[[pm.Model], Any] | None = None,
        **unknown: Any,
    ) -> xr.DataTree:
        """Sample the posterior with NUTS.

        Parameters
        ----------
        cohort
            The data.
        draws, tune, chains
            The draws kept per chain, those spent on tuning before them, and the number of chains.
        cores
            How many chains run at once. By default, as many as the processors that this process
            may use.
        random_seed
            The same seed gives the same draws on one machine, whatever ``cores`` is.
        target_accept
            By default 0.9, or 0.8 for a model of 1,000 unknowns or more, random effects included.
            One run with smaller steps then follows if any draw diverges.
        progress
            Whether to show a progress bar, or lines in the log where there can be none.
        extend
            Called with the PyMC model, inside its context, to add variables or potentials.

        Returns
        -------
        xarray.DataTree
            ArviZ InferenceData that also carries the model, for ``summary`` and the rest.

        Warns
        -----
        ConvergenceWarning
            Naming the parameters that have not converged, and the remedy.
        DataWarning
            If a rule on a marker's readings nearly reproduces an event, a group has no events, or
            a default prior holds a hazard's coefficient.

        Raises
        ------
        DataError, ModelError
            Before anything compiles, listing the problems found.
        SamplingInterrupted
            On Ctrl-C. Its ``idata`` holds the draws so far.
        """
        import joblib

        cores = joblib.cpu_count() if cores is None else cores
        counts = {"draws": draws, "tune": tune, "chains": chains, "cores": cores}
        for name in unknown:
            valid = [*counts, "random_seed", "target_accept", "progress", "extend"]
            raise ModelError(f"fit has no option {name!r}. {suggest(name, valid)}")
        for name, count in counts.items():
            if not isinstance(count, Integral) or count < 1:
                raise ModelError(f"{name} must be a whole number, 1 or more, not {count!r}.")
        if target_accept is not None and not (is_number(target_accept) and 0 < target_accept < 1):
            raise ModelError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
        if extend is not None and not callable(extend):
            raise ModelError("extend must be a function that takes the PyMC model.")
        seed = whole_seed(random_seed)
        arrays, plan = self._prepare(cohort)

        from mcicjm.inference import fitting

        options = {name: int(count) for name, count in counts.items()}
        return fitting.fit(
            arrays,
            plan,
            extend,
            seed=seed,
            target_accept=target_accept,
            progress=progress,
            **options,
        )

    def build(self, cohort: Cohort) -> pm.Model:
        """The posterior that ``fit`` samples, as a new PyMC model, for PyMC's own tools.

        Its deterministics have the names of a fit's posterior, and ``random_effects``. Its free
        variables are centred and scaled by the pre-fit, so ``pm.sample`` needs no options. Any
        model that is open is left as it is. To add to the model and still get a fit that the rest
        of the library reads, use ``fit(extend=)``.
        """
        arrays, plan = self._prepare(cohort)

        from mcicjm.inference import fitting

        return fitting.build(arrays, plan)

    def sample_prior(
        self,
        cohort: Cohort,
        *,
        draws: int = 1000,
        random_seed: int | np.random.Generator | None = None,
    ) -> xr.DataTree:
        """Independent draws of the priors, as a fit for ``predictive_check`` and the rest.

        The cohort sets the knots and the scale of the default priors, as it would in ``fit``.
        """
        if not isinstance(draws, Integral) or not 1 <= draws <= 1_000_000:
            raise ModelError(f"draws must be a whole number from 1 to 1,000,000, not {draws!r}.")
        seed = whole_seed(random_seed)
        arrays, plan = self._prepare(cohort)

        from mcicjm.inference import prior_fit

        return prior_fit.sample_prior(arrays, plan, int(draws), seed)

    def at(
        self,
        parameters: Mapping[tuple[str, str], Any] | pd.Series,
        cohort: Cohort,
        *,
        knots: xr.DataTree | Cohort | None = None,
    ) -> xr.DataTree:
        """A fit of one draw, at chosen values, to simulate or predict from.

        Parameters
        ----------
        parameters
            Keyed like ``summary``. A vector may be given whole, as in ``("psa", "ns(time, df=3)")``
            or ``("death", "log_baseline")``, and the random effects' SDs and correlations as one
            matrix, ``("random", "covariance")``. Of two entries for one value, the later counts.
        cohort
            Sets the knots, levels and centring, as it would in a fit. Its subjects suffice when
            the model states its knots.
        knots
            The fit that the values come from. Its knots, levels, centring and clock then hold in
            place of the cohort's. A column of ``summary`` knows its fit, and needs no such help.
            Other values on learnt knots are refused if they are listed one by one, as a fit's
            would be, unless this is the fit, or `cohort` again.
        """
        return fit_at(self, parameters, cohort, knots)
