"""The fallback attempts for a design matrix. `fallback` is the entry point."""
