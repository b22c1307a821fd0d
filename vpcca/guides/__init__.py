"""The guides: approximate posteriors, their algebra and their encoders."""
