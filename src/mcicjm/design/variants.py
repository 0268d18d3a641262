"""Variants of a fit: its events described differently, or its baselines moved."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping

import numpy as np

from mcicjm.design.hazards import Hazard
from mcicjm.design.model import Design
from mcicjm.spec import Event, from_plain, to_plain


def with_events(design: Design, events: Mapping[str, Event], timed: Iterable[str] = ()) -> Design:
    """``timed`` lists new factors of the events' formulas, each one number that follows time."""
    saved = from_plain(json.loads(design.to_json()))
    model = saved["model"]
    saved["model"] = dataclasses.replace(model, events={**model.events, **events})
    for code in timed:
        for name in events:
            saved["memory"]["factors"].setdefault((name, code), {"names": [""], "mean": 0.0})
    return Design.from_json(json.dumps(to_plain(saved)))


def carry_over(vectors: np.ndarray, old: Design, new: Design) -> np.ndarray:
    """Parameter vectors in another design's layout, with 0 for what only that one has."""
    result = np.zeros((*vectors.shape[:-1], len(new.layout)))
    result[..., :2] = vectors[..., :2]
    for key in new.layout.position.keys() & old.layout.position.keys():
        result[..., new.layout.position[key]] = vectors[..., old.layout.position[key]]
    return result


def baseline_moves(design: Design, hazard: Hazard) -> tuple[np.ndarray, np.ndarray]:
    """Two sets of changes to the parameters, as rows.

    The first add 1 to each stratum's log hazard. The second are all the free directions of each
    stratum's baseline, such as its level and its trend.
    """
    directions = hazard.baseline.structure(0.0, np.linspace(*design.clock, 200), 1).directions

    def in_each_stratum(weights: np.ndarray) -> np.ndarray:
        blocks = np.kron(np.eye(len(hazard.suffixes)), weights)
        moves = np.zeros((len(blocks), len(design.layout)))
        moves[:, hazard.first_weight :][:, : blocks.shape[1]] = blocks
        return moves

    free = np.array([direction.weights for direction in directions])
    level = np.array([[direction.level for direction in directions]]) @ free
    return in_each_stratum(level), in_each_stratum(free)
