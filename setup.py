import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
(VERSION,) = re.findall(r'__version__ = "(.+)"', (ROOT / "djl_neo/version.py").read_text(encoding="utf-8"))

# LMI's own handler modules, which the tests drive, import pyyaml and requests.
TEST = ["hypothesis", "openai", "psutil", "pytest", "pytest-xdist", "pyyaml", "requests", "setuptools>=70.1"]
GUIDED = ["llguidance>=0.7.29"]  # for response_format and a forced tool_choice. Both GPU runtimes bring it along
TEST += [*GUIDED, "jsonschema"]
ORACLES = ["accelerate", "compressed-tensors", "mistral-common>=1.11.7", "moto[server]", "peft"]

setup(
    name="djl_neo",
    version=VERSION,
    description="Quantizes an LLM on your own text when DJL Serving starts, measures the loss, and serves it",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["djl_neo", "djl_neo.*"]),
    package_data={
        "djl_neo": ["py.typed", "templates/*"],
        "djl_neo.calibration": ["builtin/*"],
        "djl_neo.report": ["*.jinja"],
    },
    # No more than LMI's images carry, so that a copy of the package runs there with nothing installed.
    install_requires=[
        "boto3",  # for `deploy` and `delete`. The handler uses only its botocore
        "datasets>=3.0.1",
        "filelock",
        "jinja2",
        "numpy",
        "pillow>=10.1",
        "pydantic>=2.6",
        "safetensors>=0.4.3",
        "torch>=2.6",
        "tqdm",
        "transformers>=4.51",
    ],
    extras_require={"guided": GUIDED, "test": TEST, "dev": [*TEST, *ORACLES, "build", "matplotlib", "mypy", "ruff"]},
    entry_points={"console_scripts": ["djl-neo = djl_neo.cli:main"]},
)
