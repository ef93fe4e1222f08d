"""The baseline-category logit model."""
