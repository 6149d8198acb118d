"""The documentation's code and links, the examples, and the cluster configs."""

import ast
import inspect
import json
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import jsonschema
import psutil
import pytest
import ray
import yaml

import kendo_tune

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def run_command(command, home):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # Without RAY_ADDRESS, Ray would join the cluster of a concurrently running test.
    environment = os.environ | {"HOME": str(home), "PATH": path, "RAY_ADDRESS": "local"}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.usefixtures("local_ray")
@pytest.mark.parametrize("page", list(filter(extract_code, PAGES)), ids=lambda page: page.name)
def test_page_code_runs(page, default_storage, monkeypatch, capsys):
    monkeypatch.chdir(default_storage)
    exec(extract_code(page), {"__name__": "__main__"})
    assert capsys.readouterr().out
    runs_tune = "from ray import tune" in extract_code(page)
    assert bool(list(default_storage.glob("*/searcher-state-*"))) == runs_tune


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_readme_links_to_every_page():
    linked_names = re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text())
    assert set(linked_names) == {page.name for page in PAGES[1:]}


def get_documented_arguments(class_name):
    """Return the arguments in a class's signature in the reference, or else in its first table."""
    text = (ROOT / "docs/reference.md").read_text()
    if signature := re.search(rf"`{class_name}(\([^`]*\))`", text):
        arguments = ast.parse(f"def f{signature[1]}: pass").body[0].args
        return [argument.arg for argument in arguments.args + arguments.kwonlyargs]
    table = text.split(f"## {class_name}\n\n")[1].split("\n\n")[0]
    first_column = " ".join(row.split("|")[1] for row in table.splitlines())
    return re.findall(r"`(\w+)`", first_column)


@pytest.mark.parametrize("class_name", [name for name in kendo_tune.__all__ if name[0].isupper()])
def test_reference_lists_exactly_the_constructor_arguments(class_name):
    expected = list(inspect.signature(getattr(kendo_tune, class_name)).parameters)
    assert get_documented_arguments(class_name) == expected


def test_architecture_table_lists_every_top_level_module():
    section = (ROOT / "docs/method.md").read_text().split("## Architecture")[1]
    cells = " ".join(re.findall(r"^\| \d \|(.*?)\|", section, re.MULTILINE))
    expected = {module.name for module in pkgutil.iter_modules(kendo_tune.__path__)}
    assert set(re.findall(r"`(\w+)/?`", cells)) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_benchmark_modules_exist(page):
    modules = re.findall(r"python -m (benchmarks[\w.]+)", page.read_text())
    paths = [ROOT / module.replace(".", "/") for module in modules]
    assert [path for path in paths if not (path.is_dir() or path.with_suffix(".py").exists())] == []


def test_digits_example_prints_best_config(tmp_path):
    output = run_command([sys.executable, "examples/digits.py", "--trials", "8"], tmp_path)
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 90
    assert "Best config: {'lr'" in output
    assert "Kernel weights: {'rbf'" in output


def test_airfoil_example_accepts_files_and_synthetic_data(tmp_path, monkeypatch, capsys):
    example = runpy.run_path(str(ROOT / "examples/airfoil.py"))

    def run_example(*arguments):
        monkeypatch.setattr(sys, "argv", ["airfoil.py", "--labels", "40", *map(str, arguments)])
        example["main"]()
        return capsys.readouterr().out

    outputs = [run_example("--seed", seed) for seed in range(5)]
    assert sum(float(re.findall(r"([\d.]+) dB", output)[-1]) for output in outputs) / 5 < 1
    table = example["make_synthetic_table"]()[:90].round(4)
    table["frequency"] = (200 + 1000 * table["frequency"]).astype(int)
    table.to_csv(tmp_path / "plain", index=False)
    table.to_csv(tmp_path / "uci", sep="\t", index=False, header=False)
    table.to_csv(tmp_path / "excel", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    table.iloc[:, ::-1].to_csv(tmp_path / "indexed")
    [output] = {run_example(tmp_path / name) for name in ("plain", "uci", "excel", "indexed")}
    assert output.startswith("90 rows")
    table.iloc[:, ::-1].to_csv(tmp_path / "reversed", index=False, header=False)
    with pytest.raises(SystemExit, match="line 1 must begin with Hz"):
        run_example(tmp_path / "reversed")


@pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
@pytest.mark.usefixtures("local_ray")
def test_local_cluster_runs_example_and_stops_only_its_nodes(tmp_path):
    example = ["python", "examples/accuracy_vs_latency.py", "--trials", "8"]
    output = run_command(["cluster/local.sh", *example], tmp_path)
    assert re.search(r"Pareto front:\ntrial_id +accuracy +latency_ms.*\n\w+ +0\.\d+", output)
    logs = [path.read_text() for path in tmp_path.glob("ray_results/*/*/result.json")]
    nodes = {json.loads(line)["node_ip"] for log in logs for line in log.splitlines()}
    assert set() < nodes <= {"127.0.0.3", "127.0.0.4"}
    [temp_directory] = set(re.findall(r"/tmp/kendo-\w+", output))
    commands = [" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])]
    assert [command for command in commands if temp_directory in command] == []
    assert ray.get(ray.remote(lambda: "alive").remote()) == "alive"


def test_launcher_config_matches_ray_schema():
    schema = json.loads((files("ray.autoscaler") / "ray-schema.json").read_text())
    config = yaml.safe_load((ROOT / "cluster/launcher.yaml").read_text())
    assert list(jsonschema.Draft7Validator(schema).iter_errors(config)) == []
