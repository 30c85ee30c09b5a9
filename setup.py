"""Hand settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

parser = ConfigParser()
parser.read_string(Path(__file__).with_name("settings.ini").read_text(encoding="utf-8"))
settings = parser["DEFAULT"]
name = settings["lib_name"]


def lines(key: str) -> list[str]:
    return [line for line in settings[key].splitlines() if line]


setup(
    python_requires=f">={settings['min_python']}",
    install_requires=lines("requirements"),
    extras_require={extra: lines(f"{extra}_requirements") for extra in ("transformers", "captum", "dev", "lab")},
    entry_points={"console_scripts": lines("console_scripts"), "nbdev": [f"{name}={name}._modidx:d"]},
)
