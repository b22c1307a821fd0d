"""The guides of the deep model: one for all views together, and one for each view apart."""
