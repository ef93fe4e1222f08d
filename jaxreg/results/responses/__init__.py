"""The results of fits to several responses, to complex values, and to images."""
