"""Solvers that fit a model, and the draws and scores taken from a fit."""
