"""The rivals of a subject's single proposal: its other modes, in coordinates that suit them all.

A mode at which readings are believed stays with those readings when the parameters change. Samples
do so too only if they are whitened by a site that holds the trajectory at *every* reading. So a
mixture has a *tight* site, with the mean of the usual one and the full precision of each Student-t
reading. A mode that ignores readings then moves in these coordinates, but little for its width.
"""

from __future__ import annotations

import numpy as np

from mcicjm.design.frames import ordered_key, ranks_of
from mcicjm.likelihood.mixtures import Mixture
from mcicjm.likelihood.modes import Places, Readings, distinct, find_places
from mcicjm.likelihood.proposals import Proposals
from mcicjm.likelihood.sites import Messages, Sites
from mcicjm.spec import StudentT


def _is_heavy(messages: Messages) -> bool:
    return isinstance(messages.rows.outcome.family, StudentT)


def has_rivals(sites: Sites) -> bool:
    """Whether any Student-t reading bears on a random effect."""
    return any(map(_is_heavy, sites.messages))


def _readings(
    sites: Sites, messages: Messages, parameters: np.ndarray, fitted: np.ndarray
) -> Readings:
    """Some Student-t rows, with the effects and the values measured from the ``fitted`` ones."""
    rows, layout, name = messages.rows, sites.design.layout, messages.rows.outcome.name
    sigma, df = (
        layout.fixed[key] if key in layout.fixed else parameters[layout.position[key]]
        for key in [(name, "sigma"), (name, "df")]
    )
    loadings = sites.loadings[:, messages.predictor.rows][rows.frame.case]
    # An interval counts as a reading at its middle, with more noise.
    width = rows.upper - rows.lower if rows.kind == "between" else np.zeros(len(rows))
    return Readings(
        design=np.vecmat(messages.basis.T, loadings),
        value=rows.limit - width / 2 - rows.offset - fitted,
        side=(2.0 * rows.is_above - 1) * (rows.kind == "beyond"),
        scale=np.sqrt(sigma**2 + width**2 / 12),
        df=np.full(len(rows), df),
        share=messages.share,
        marker=np.full(len(rows), list(sites.design.markers).index(name)),
        place=np.asarray(rows.slot),
    )


class Rivals:
    """The tight ``sites`` of a cohort's cases, and each subject's rival components under them.

    It is made from the usual sites, fitted at these parameters, and leaves that object changed.
    """

    def __init__(self, sites: Sites, parameters: np.ndarray) -> None:
        self._starts, usual = sites.arrays.case_starts, sites.quadratics
        features = sites.solve(usual)
        mean, usual_root = sites.mean.T, _root(sites.covariance)
        without, tight, parts = list(usual), list(usual), []
        for k, messages in enumerate(sites.messages):
            if _is_heavy(messages):
                fitted, (precision, linear) = messages.predict(features), usual[k]
                own = _readings(sites, messages, parameters, fitted)
                parts.append((messages.rows.frame.case, *own))
                more = np.maximum((own.df + 1) / (own.df + 3) / own.scale**2 - precision, 0)
                tight[k] = precision + more, linear + more * fitted
                without[k] = np.zeros_like(more), np.zeros_like(more)
        sites.solve(without)
        centre, factor = sites.mean.T - mean, np.linalg.cholesky(sites.covariance)
        self._without = sites.mean.T, factor
        sites.solve(tight)
        self.sites, root = sites.sites, _root(sites.covariance)
        # From the usual coordinates, and from those of the search, to the tight ones.
        self._turn = root @ np.linalg.inv(usual_root)
        self._centre, self._factor = np.matvec(root, centre), root @ factor

        case, *fields = (np.concatenate(field) for field in zip(*parts, strict=True))
        readings = Readings(*fields)
        order = np.lexsort((readings.place, readings.marker, case))
        case, readings = case[order], Readings(*(field[order] for field in fields))
        counts = np.unique(ordered_key(case, readings.marker), return_counts=True)[1]
        readings = readings._replace(
            design=np.vecmat(readings.design, factor[case]),
            value=readings.value - np.vecdot(readings.design, centre[case]),
            place=ranks_of(counts)[1],
        )
        self._places = find_places(readings, case, -np.matvec(np.linalg.inv(factor), centre))

    def __contains__(self, subject: int) -> bool:
        """Whether the subject has any Student-t reading."""
        return self._starts[subject] in self._places

    def places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Log masses, and the random effects' means and covariances, on axes (places, cases)."""
        centre, factor = self._without
        shape = max((len(own.mean) for own in self._places.values()), default=1), *centre.shape
        log_mass, mean = np.full(shape[:2], -np.inf), np.zeros(shape)
        covariance = np.zeros((*shape, shape[2]))
        for case, own in self._places.items():
            at = slice(len(own.mean)), case
            log_mass[at], mean[at], covariance[at] = own.log_mass, own.mean, own.covariance
        return log_mass, centre + np.matvec(factor, mean), factor @ covariance @ factor.mT

    def trial(self, subject: int, single: Proposals) -> Mixture:
        """The mixture that tests a subject's single proposal against its rivals."""
        rivals = self._of(subject, single.centre.shape[1])
        return Mixture.trial(self._tightened(subject, single), rivals)

    def _tightened(self, subject: int, single: Proposals) -> Proposals:
        """A subject's single proposal, moved from the usual coordinates to the tight ones."""
        turn, size = np.eye(single.centre.shape[1]), self._turn.shape[1]
        turn[:size, :size] = self._turn[self._starts[subject]]
        factor = turn @ single.factor
        return Proposals(
            single.centre @ turn.T, np.linalg.cholesky(factor @ factor.mT), single.used
        )

    def _of(self, subject: int, coordinates: int) -> Proposals:
        """The places of all of a subject's cases, and then one that ignores the t readings."""
        cases, parts = range(*self._starts[subject : subject + 2]), []
        for case in cases:
            log_mass, slack, mean, covariance, _ = self._places[case]
            factor = self._factor[case]
            moved = self._centre[case] + mean @ factor.T, factor @ covariance @ factor.T
            parts.append((log_mass - log_mass.max(), slack, *moved))
        *ranks, mean, covariance = (np.concatenate(field) for field in zip(*parts, strict=True))
        if len(cases) > 1:
            pooled = *ranks, mean, covariance, np.linalg.inv(covariance)
            (chosen,), _ = distinct(Places(*(field[None] for field in pooled)))
            mean, covariance = mean[chosen], covariance[chosen]
        size, wide = mean.shape[1], self._factor[cases[0]]
        rivals = Proposals.standard(np.full(len(mean) + 1, coordinates))
        rivals.centre[:, :size] = [*mean, self._centre[cases[0]]]
        rivals.factor[:, :size, :size] = np.linalg.cholesky([*covariance, wide @ wide.T])
        return rivals


def _root(covariance: np.ndarray) -> np.ndarray:
    """The matrix by which the whitening multiplies a deviation from the mean."""
    return np.linalg.cholesky(np.linalg.inv(covariance)).mT
