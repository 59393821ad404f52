"""Print the lowest version that pyproject.toml allows of each package, as constraints for pip."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["hub"], *extras["onnx"]):
    name, version = requirement.split(">=")
    print(f"{name}=={version}")
