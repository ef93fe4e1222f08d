"""Everything that reads, rewrites or interprets a jaxpr. It has no statistical code."""
