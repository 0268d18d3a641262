"""Tables read from a fit."""

from mcicjm.results.parameters import hazard_ratios, prior_table, summary

__all__ = ["hazard_ratios", "prior_table", "summary"]
