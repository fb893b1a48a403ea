import os

import numpy as np
import pytest

import ms_dispatch as msd
from ms_dispatch import native
from ms_dispatch.errors import KernelError, RegistrationError
from tests.support.processes import run_script
from tests.support.programs import build_probes, probes


def levels_under(cap):
    return run_script(f"""
        import os
        os.environ["MS_DISPATCH_ISA"] = {cap!r}
        try:
            from ms_dispatch import native
            print(*native.levels())
        except Exception as error:
            print(type(error).__name__, error)
    """).strip()


def test_the_environment_caps_the_levels():
    assert levels_under("baseline") == native.levels()[0]
    assert levels_under(native.levels()[-1].upper()).split() == list(native.levels())


def test_a_wrong_cap_names_the_right_ones():
    message = levels_under("avx3")
    assert message.startswith("Error MS_DISPATCH_ISA is 'avx3'")
    assert native.levels()[0] in message


def test_every_kernel_is_built_for_every_level_from_a_shipped_source():
    for name in native.kernel_names():
        source = native.csrc_folder() / "kernels" / f"{native.kernel_source(name)}.c"
        if "#define MSD_EXTENSIONS_ONLY" not in source.read_text():
            addresses = {native.kernel_address(name, level) for level in native.levels()}
            assert len(addresses) == len(native.levels())


@pytest.mark.parametrize(("name", "level"), [("nothing", native.levels()[0]), ("copy", "sparc")])
def test_an_unknown_kernel_or_level_is_an_error(name, level):
    with pytest.raises(msd.DispatchError, match=r"nothing|sparc"):
        native.kernel_address(name, level)


def test_a_lone_call_takes_strides_and_reports_failure():
    source, target = np.arange(6.0).reshape(2, 3), np.empty((3, 2))
    native.call("copy", [source.T], [target])
    np.testing.assert_array_equal(target, source.T)
    with pytest.raises(KernelError, match="row is out of range"):
        native.call("copy_to_row", [source[0, :2], np.array(3)], [target])


def test_a_plugin_describes_its_kernels():
    assert probes()["echo"][2:8] == ("probe::Echo", "cpu", "int64", "contiguous", 3, (7, None))
    assert probes()["locate"][2:8] == ("probe::Locate", "cpu", "any", "contiguous", 0, None)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("-DCLAIMED_VERSION=99", "ABI version 99"),
        ("-DCLAIMED_SIZE=8", "size of 8 bytes"),
        ("-Dmsd_plugin_kernels=other", "does not export msd_plugin_kernels"),
    ],
)
def test_a_plugin_of_another_abi_is_refused(tmp_path, flag, message):
    with pytest.raises(RegistrationError, match=message):
        native.load_library(build_probes(tmp_path, flag))


def test_a_file_that_is_no_library_is_refused():
    with pytest.raises(RegistrationError, match=os.path.basename(__file__)):
        native.load_library(__file__)
