"""The dashboard, as a browser shows it during a sweep."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from commands import ANY_PORT, LONG, line_starting, start, wait_until, with_fault, write

webdriver = pytest.importorskip(
    "selenium.webdriver", reason="selenium, of the ci extra, is missing"
)
pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("chromedriver")),
    reason="chromium or chromedriver is not installed",
)
# The plots are drawn on canvases, so what they show is read from their data.
PROGRESS_BARS = """
const models = window.Bokeh?.documents.flatMap(document => [...document.all_models]) ?? [];
const bars = models.find(model => model.data && "show-name" in model.data)?.data;
return bars ? [...bars.name].map((name, k) => [name, bars.memory[k] + bars.released[k], bars.all[k]]) : [];
"""


@contextmanager
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    switches = (
        "headless no-sandbox no-proxy-server disable-gpu disable-quic no-first-run disable-sync "
        "disable-background-networking disable-component-update disable-dev-shm-usage"
    )
    for switch in (*switches.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"):
        options.add_argument(f"--{switch}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as opened:
        yield opened


@pytest.mark.slow
def test_the_dashboard_shows_the_tasks():
    options = ("--cluster", "cpu", "--workers", "1", "--keep-open", *ANY_PORT)
    environment = os.environ | with_fault("waits for a second worker")
    with start("sweep", write(LONG), *options, env=environment) as process, browser() as page:
        tasks = int(line_starting(process, "Plan").split()[-2])
        page.get(line_starting(process, "Dashboard"))
        wait_until(
            lambda: page.execute_script(PROGRESS_BARS) == [["floquet", 0, tasks]], seconds=60
        )
        Path("second").touch()
        wait_until(
            lambda: page.execute_script(PROGRESS_BARS) == [["floquet", tasks, tasks]], seconds=60
        )
        line_starting(process, "The dashboard stays")
        process.terminate()
    assert process.returncode == 0
