"""A fit as InferenceData: what it holds, how it is checked and how it is saved. Needs no PyMC."""

from mcicjm.fits.format import design_of, make_fit, parameter_draws

__all__ = ["design_of", "make_fit", "parameter_draws"]
