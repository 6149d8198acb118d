"""The page's views and their interactions, in Chromium."""

import ast
import os
import shutil
from functools import partial

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

from benchmarks.synthetic_experiment import write_experiment
from kendo_tune import Report
from kendo_tune.report.watch import watch_experiment
from tests.report.conftest import FORMULA, IMAGE, SCRIPT

pytestmark = pytest.mark.skipif(
    not shutil.which("chromedriver"), reason="needs Chromium and its driver"
)
PLOTS = ("curves", "scatter", "parallel")
TIMEOUT_S = 60


def start_browser():
    options = webdriver.ChromeOptions()
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync"
    if os.geteuid() == 0:
        flags += " no-sandbox"
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


@pytest.fixture(scope="module")
def shared_browser():
    with start_browser() as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    shared_browser.set_window_size(1366, 900)
    yield shared_browser
    shared_browser.get("about:blank")
    assert shared_browser.get_log("browser") == []


def wait_until(browser, condition):
    return WebDriverWait(browser, TIMEOUT_S, 0.05).until(lambda _: condition())


def find_element(browser, selector):
    return browser.find_element("css selector", selector)


def click_element(browser, selector):
    element = find_element(browser, selector)
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    element.click()


def open_page(browser, path):
    browser.get(path.as_uri())
    wait_until(browser, lambda: find_element(browser, "body[data-ready]"))


def get_plotted_trials(browser, plot, name=None):
    """Return the indices of the selected trials in a plot, or of those in the trace `name`."""
    script = "return document.getElementById(arguments[0]).data.map(t => [t.name, t.customdata])"
    return {
        trial
        for trace_name, trials in browser.execute_script(script, plot)
        if trace_name == name or (name is None and trace_name != "excluded")
        for trial in trials or ()
    }


def get_table_column(browser, index):
    script = "return [...document.querySelectorAll(arguments[0])].map(cell => cell.textContent)"
    return browser.execute_script(script, f"#trials td:nth-child({index + 1})")


def wait_for_selection(browser, expected):
    """Wait until every plot shows exactly the trials `expected`."""
    wait_until(
        browser, lambda: all(get_plotted_trials(browser, plot) == set(expected) for plot in PLOTS)
    )


def move_pointer(browser, plot, x, y):
    """Return actions that move to a point given in a plot's data coordinates."""
    script = """
        const [id, x, y] = arguments, plot = document.getElementById(id);
        plot.scrollIntoView({block: "center"});
        const {xaxis, yaxis} = plot._fullLayout, box = plot.getBoundingClientRect();
        return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(y)];
    """
    actions = ActionChains(browser, duration=0)
    position = browser.execute_script(script, plot, float(x), float(y))
    actions.w3c_actions.pointer_action.move_to_location(*map(round, position))
    return actions


def drag_box(browser, plot, start, end):
    move_pointer(browser, plot, *start).click_and_hold().perform()
    move_pointer(browser, plot, *end).release().perform()


def test_selection_in_each_view_filters_the_others(browser, transformer_report, tmp_path):
    trials = transformer_report.tables["trials"]
    open_page(browser, transformer_report.save(tmp_path))
    wait_for_selection(browser, trials.index)
    for status in ("stopped", "paused", "diverged", "running"):
        assert get_plotted_trials(browser, "curves", status) == set(
            trials.query("status == @status").index
        )

    drag_box(browser, "curves", (15, 3.2), (20, 2.0))
    finished = trials.query("status == 'finished'")
    wait_for_selection(browser, finished.index)
    assert get_table_column(browser, 1) == finished.sort_values("loss")["trial_id"].tolist()
    drag_box(browser, "scatter", (20.5, 3.0), (41, 1.97))
    wait_for_selection(browser, finished.index[finished.index >= 20])

    click_element(browser, "#clear")
    wait_for_selection(browser, trials.index)
    drag_box(browser, "parallel", (1, 1.04), (1.05, 0.5))
    lr = trials["config/lr"]
    upper_half = trials.index[lr > (lr.min() * lr.max()) ** 0.5]
    wait_for_selection(browser, upper_half)
    click_element(browser, "#statuses button[value=diverged]")
    wait_for_selection(browser, upper_half.intersection(trials.query("status != 'diverged'").index))

    click_element(browser, "#clear")
    click_element(browser, "#trials tbody input")
    wait_for_selection(browser, [finished["loss"].idxmin()])
    assert len(get_table_column(browser, 1)) == 20
    click_element(browser, "#clear")
    find_element(browser, "#query").send_keys("paused")
    wait_for_selection(browser, [37])


def test_table_sorts_and_pages_and_config_is_copied(browser, transformer_report, tmp_path):
    trials = transformer_report.tables["trials"]
    open_page(browser, transformer_report.save(tmp_path))
    for is_ascending in (True, False):
        click_element(browser, "#trials th:nth-child(5) button")
        first_page = get_table_column(browser, 1)
        click_element(browser, "#next")
        expected = trials.sort_values("loss", ascending=is_ascending)["trial_id"].tolist()
        assert first_page + get_table_column(browser, 1) == expected
    click_element(browser, "button[data-copy=config]")
    find_element(browser, "#query").send_keys(Keys.CONTROL, "v")
    pasted = find_element(browser, "#query").get_property("value")
    assert ast.literal_eval(pasted) == ast.literal_eval(transformer_report.summary["config"])


def test_pareto_point_shows_its_config_and_selects_its_trial(
    browser, two_objective_report, tmp_path
):
    trials = two_objective_report.tables["trials"]
    front = trials[trials["trial_id"].isin(two_objective_report.tables["front"]["trial_id"])]
    open_page(browser, two_objective_report.save(tmp_path))
    assert get_plotted_trials(browser, "scatter", "best") == set(front.index)
    trial = front.iloc[0]
    move_pointer(browser, "scatter", trial["loss"], trial["parameters"]).perform()
    label = wait_until(browser, lambda: find_element(browser, "#scatter .hovertext").text)
    assert trial["trial_id"] in label and f"lr: {trial['config/lr']}" in label
    ActionChains(browser).click().perform()
    wait_for_selection(browser, [trial.name])
    assert get_table_column(browser, 1) == [trial["trial_id"]]

    click_element(browser, "#clear")
    drag_box(browser, "scatter", (2.0, 3e7), (4.0, 5e6))  # the vertical axis is logarithmic
    wait_for_selection(browser, trials.query("`config/width` == 1024 and 2 < loss < 4").index)
    Select(find_element(browser, "#curveMetric")).select_by_visible_text("parameters")
    assert wait_until(
        browser, lambda: find_element(browser, "#curves .ytitle").text == "parameters"
    )


def test_user_text_stays_text_on_a_phone_and_in_a_notebook(browser, report, tmp_path):
    browser.set_window_size(420, 900)
    open_page(browser, report.save(tmp_path))
    text = find_element(browser, "body").text
    assert SCRIPT in text and IMAGE in text and FORMULA in text
    assert find_element(browser, "#curves .ytitle").text == IMAGE
    move_pointer(browser, "scatter", 80, 0.5).perform()
    label = wait_until(browser, lambda: find_element(browser, "#scatter .hovertext").text)
    assert FORMULA in label and IMAGE in label and SCRIPT[:30] in label
    assert browser.title == "my run: tuning report"
    assert browser.find_elements("css selector", "img, [src], [onerror]") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    widths = [svg.rect["width"] for svg in browser.find_elements("css selector", "figure > svg")]
    assert len(widths) == len(report.figures) - 1 == 4 and min(widths) > 300
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")

    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<meta charset=utf-8>{report._repr_html_()}")
    browser.get(notebook.as_uri())
    browser.switch_to.frame(0)
    wait_until(browser, lambda: find_element(browser, "body[data-ready]"))
    assert get_plotted_trials(browser, "scatter") == set(range(80))


def test_open_page_follows_the_run_and_keeps_its_selection(browser, tmp_path):
    def write_trials(count):
        configs = [{"x": x} for x in range(count)]
        return write_experiment(tmp_path / "run", configs, lambda c: [{"y": 10 - c["x"]}])

    (tmp_path / "run").mkdir()
    build_report = partial(Report, write_trials(0), "y", "min")
    updates = watch_experiment(str(tmp_path / "run"), build_report, tmp_path, 0.3)
    open_page(browser, next(updates))
    assert find_element(browser, "#selection").text == "0 of 0 trials selected"
    read_selection = partial(
        browser.execute_script,
        "return document.querySelector('body[data-ready] #selection')?.textContent",
    )
    write_trials(3)
    next(updates)
    wait_until(browser, lambda: read_selection() == "3 of 3 trials selected")
    click_element(browser, "#trials tbody input")
    write_trials(5)
    next(updates)
    wait_until(browser, lambda: read_selection() == "1 of 5 trials selected")
    assert get_plotted_trials(browser, "curves") == {2}
