"""Response distributions, links and samplers."""
