"""Fits as single files of safetensors and JSON. Loading one never runs code from it."""

from vpcca.saving.fits import load, save

__all__ = ["load", "save"]
