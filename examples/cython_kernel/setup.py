"""Build with `python setup.py build_ext --inplace`, and then try `python run.py`."""

from Cython.Build import cythonize
from setuptools import Extension, setup

import ms_dispatch as msd

setup(ext_modules=cythonize([Extension("rows", ["rows.pyx"], include_dirs=[msd.get_include()])]))
