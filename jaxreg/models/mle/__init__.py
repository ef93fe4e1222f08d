"""Maximum likelihood from a log-density."""
