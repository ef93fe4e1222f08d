"""Print pip constraints that pin each dependency, optional ones too, to its lowest version."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [project["optional-dependencies"][name] for name in ("dask", "plot", "sklearn", "store")]
for requirements in (project["dependencies"], *extras):
    for requirement in requirements:
        match = re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", requirement)
        if match is None:
            raise SystemExit(f"The requirement {requirement!r} has no lower bound.")
        print(f"{match[1]}=={match[2]}")
