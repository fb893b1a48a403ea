"""Build with `python setup.py build_ext --inplace`, and then try `python run.py`."""

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

import ms_dispatch as msd

setup(ext_modules=[Pybind11Extension("scaling", ["scaling.cpp"], include_dirs=[msd.get_include()])])
