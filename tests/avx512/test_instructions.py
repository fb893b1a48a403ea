import re

from tests.avx512.machine import translated
from tests.support.needs import ROOT


def test_the_model_has_every_instruction_that_a_kernel_uses():
    sources = [*ROOT.glob("csrc/kernels/*/*.[ch]"), *ROOT.glob("csrc/simd/*.h")]
    used = set(re.findall(r"\bmodel_(\w+)\(", "".join(map(translated, sources))))
    model = (ROOT / "tests/avx512/model.h").read_text()
    assert {"fmadd_ps", "vpdpbusd"} <= used
    assert {name for name in used if not re.search(rf"\b(model_)?{name}[,(]", model)} == set()
