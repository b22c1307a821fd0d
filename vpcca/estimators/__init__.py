"""The scikit-learn estimators: what knows the user's data and drives the Pyro programs."""
