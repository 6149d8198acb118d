import subprocess
import sys


def test_gp_and_acquisition_import_without_ray():
    modules = "kendo_tune.acquisition.composite, kendo_tune.gp.fitting"
    code = f"import sys; sys.modules['ray'] = None; import {modules}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
