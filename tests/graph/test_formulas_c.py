"""The C spelling of every formula is strict C99, and computes what the reference does."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from ms_dispatch import native, operators
from ms_dispatch.graph.formulas import Expression, variable
from ms_dispatch.graph.formulas_c import c_type, spell, spell_literal
from tests.support.cases import assert_close
from tests.support.formulas import CASES, DTYPES, awkward, expected, inputs_for, tolerances
from tests.support.needs import require

TYPED_CASES = [(case, dtype) for case in CASES for dtype in case.dtypes]


def c_function(name, case, dtype):
    inputs = tuple(variable(x.dtype) for x in inputs_for(case, dtype, with_awkward=False))
    result = operators.load(case.op).formula(*inputs, **case.attributes or {})
    reads = [f"(({c_type(x.dtype)} *)data[{at}])[i]" for at, x in enumerate(inputs)]
    lines, (value,) = spell(Expression(inputs, (result,)), reads)
    lines.append(f"(({c_type(result.dtype)} *)data[{len(inputs)}])[i] = {value};")
    loop = "\n".join(["for (int i = 0; i < count; i++) {", *lines, "}"])
    return f"int {name}(void **data, int count) {{\n{loop}\nreturn 0;\n}}"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    require(shutil.which("cc"), "a C compiler")
    parts = ['#include "simd/half.h"']
    parts += [c_function(f"f{index}", *typed) for index, typed in enumerate(TYPED_CASES)]
    for dtype in DTYPES:
        literals = ", ".join(map(spell_literal, awkward(dtype)))
        parts.append(f"const {c_type(np.dtype(dtype))} awkward_{dtype}[] = {{{literals}}};")
    folder = tmp_path_factory.mktemp("formulas")
    (folder / "all.c").write_text("\n".join(parts))
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-ffp-contract=off", "-shared", "-fPIC"]
    command = ["cc", *flags, f"-I{native.csrc_folder()}", "all.c", "-o", "all.so", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "all.so"))


def call(library, case, dtype, arrays):
    pointers = (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
    return library[f"f{TYPED_CASES.index((case, dtype))}"](pointers, len(arrays[0]))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_c_matches_reference(library, case):
    for dtype in case.dtypes:
        inputs = inputs_for(case, dtype)
        want = expected(case, inputs)
        got = np.zeros_like(want)
        assert call(library, case, dtype, [*inputs, got]) == 0
        assert_close(got, want, *tolerances(want.dtype), label=dtype)


@pytest.mark.parametrize("divisor", [0, -1])
def test_integer_division_without_a_result_fails(library, divisor):
    case = next(case for case in CASES if case.op == "Div")
    arrays = [np.int32([-(2**31)]), np.int32([divisor]), np.int32([0])]
    assert call(library, case, "int32", arrays) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_literals_are_exact(library, dtype):
    want = awkward(dtype)
    stored = (ctypes.c_char * want.nbytes).in_dll(library, f"awkward_{dtype}")
    assert bytes(stored) == want.tobytes()
