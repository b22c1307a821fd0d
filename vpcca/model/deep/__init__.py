"""The generative programs of the deep model, and their networks."""
