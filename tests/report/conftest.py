import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def table():
    rng = np.random.default_rng(5)
    x, site = rng.uniform(0.2, 3, 48), np.arange(48) % 8
    arm = pd.Categorical(np.where(np.arange(48) % 3, "treated", "none"), ["treated", "none"])
    y = 4 * np.exp(-0.7 * x) + (arm == "none") / 2 + rng.normal(size=8)[site] / 3
    columns = {"x": x, "y": y + rng.normal(size=48) / 5, "arm": arm, "site": site}
    return pd.DataFrame(
        columns | {"half": np.where(site < 4, "a", "b"), "hits": rng.poisson(5 * x)}
    )
