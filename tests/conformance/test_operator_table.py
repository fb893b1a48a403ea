import runpy

from tests.support.needs import ROOT


def test_the_table_of_ops_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "operator_table.py"))
    assert tool["PAGE"].read_text() == tool["remade_page"](), "run tools/operator_table.py"
