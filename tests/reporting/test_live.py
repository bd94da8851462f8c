"""A running search, as a real Chromium sees it in Ray's dashboard and on the watched page."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

import ray_ood
from tests.lab import until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]
# A trial waits until the folder `gate` has more files than the run has trials.
HELD = """
import pathlib, time
from ray_ood.methods.erm import ERM

class Held(ERM):
    PACKED = None

    def stages(self):
        here = pathlib.Path({folder!r})
        while len([*here.glob("gate/*")]) <= len([*here.glob("run/jobs/*/*/records.json")]):
            time.sleep(0.1)
        return super().stages()
"""
TRIALS = 6


@pytest.fixture
def allow(features, tmp_path):
    """Starts a search in `run`. The function lets it come as far as that many trials."""
    (tmp_path / "held.py").write_text(HELD.format(folder=str(tmp_path)))
    (tmp_path / "gate").mkdir()
    experiment = {
        "data": features.folder.uri,
        "methods": {"held": {"method": f"{tmp_path}/held.py:Held"}},
        "optimizer": {"lr": {"loguniform": [1e-3, 0.1]}},
        "training": {"steps": 8, "evaluations": 2},
        "search": {"trials": TRIALS, "seeds": 0, "prune": False},
        "resources": {"max_concurrent": 1},
    }

    def open_gate(count):
        for number in range(count):
            (tmp_path / f"gate/{number}").touch()

    def allow(count):
        open_gate(count)
        records = "run/jobs/*/*/records.json"
        until(lambda: search.done() or len([*tmp_path.glob(records)]) == count, "the trials")
        if search.done() or count == TRIALS:
            search.result()

    with ThreadPoolExecutor(1) as pool:
        search = pool.submit(ray_ood.tune, experiment, out=tmp_path / "run")
        yield allow
        open_gate(100)


def test_the_dashboard_and_the_watched_page_follow_a_search(browser, allow, tmp_path, capsys):
    def shows(text):
        until(lambda: text in browser.execute_script("return document.body.innerText"), text, 40)

    run = tmp_path / "run"
    allow(1)
    assert f"ray-ood watch {run}" in capsys.readouterr().err
    with ray_ood.watch(run, wait=False) as server:
        browser.set_window_size(1300, 1300)
        browser.get(server.url)
        shows("of the 1 that have ended")
        browser.execute_script("window.notReloaded = true")
        allow(3)
        shows("of the 3 that have ended")
        page = browser.current_window_handle

        best = ray_ood.trials(run, quiet=True)[0]
        settings = f"optimizer.lr={best['config']['optimizer']['lr']:.3g}"
        line = f"{100 * best['score']:.1f}  held trial {best['trial']} (complete): {settings}"
        dashboard = until(lambda: ray_ood.status(run, quiet=True)["dashboard"], "its address")
        token = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text().strip()

        def ask(path):
            headers = {"Authorization": f"Bearer {token}"}
            return requests.get(f"{dashboard}/api/{path}", headers=headers, timeout=60)

        def tasks():
            found = ask("v0/tasks?limit=1000").json()["data"]["result"]["result"]
            return {task["name"]: task for task in found}

        until(lambda: f"3 of {TRIALS} trials" in ask("jobs/").text, "the job's status")
        [job] = ask("jobs/").json()
        browser.switch_to.new_window()
        browser.get(f"{dashboard}/api/authentication_mode")
        browser.add_cookie({"name": "ray-authentication-token", "value": token})
        browser.get(f"{dashboard}/#/jobs/{job['job_id']}")
        shows(f"3 of {TRIALS} trials have ended. The best, by validation")
        log = browser.execute_script("return document.body.textContent")
        assert " ".join(line.split()) in " ".join(log.split())
        # The bar counts a task for each trial and each of the four jobs, and none of Tune's own.
        shows(f"Total: {TRIALS + 4}")
        shows("Finished: 5")
        task = tasks()[f"held trial {best['trial']}"]
        assert line in ask(f"v0/logs/file?task_id={task['task_id']}").text
        result = ask(f"v0/logs/file?task_id={tasks()[f'result 1 of {TRIALS}']['task_id']}").text
        assert re.search(r"\d\.\d  held trial 0 \(complete\): optimizer.lr=", result)
        browser.close()

        browser.switch_to.window(page)
        allow(TRIALS)
        shows("The search is finished")
        shows("Take held")
        assert browser.execute_script("return window.notReloaded")
    shows("ray-ood watch does not answer")
