"""When not to trust a fit."""
