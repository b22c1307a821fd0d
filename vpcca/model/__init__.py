"""The generative programs, with their priors, likelihoods and decoders."""
