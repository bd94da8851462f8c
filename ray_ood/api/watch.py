"""`watch`. Like `report`, it only reads the run's folder."""

from ray_ood.api.report import read_report_data
from ray_ood.api.status import observe
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.html.live import LivePage
from ray_ood.reporting.html.server import PageServer
from ray_ood.reporting.terminal.tables import say

_PORT = 8266


def watch(run: Location, *, port: int | None = None, wait: bool = True) -> PageServer:
    """Serve a run's page on this machine's loopback address, and keep it current.

    Parameters
    ----------
    run : str or path
        The run's folder, finished or not, on disk or at an ``s3://`` address.
    port : int, optional
        The port to listen on. The default is 8266, or any free port if that one is taken.
    wait : bool, default True
        Serve until Ctrl-C. Otherwise, return at once and serve in the background.

    Returns
    -------
    server
        Its ``url`` is the page's address. ``close()``, or the end of a ``with`` block, stops it.

    Examples
    --------
    >>> import ray_ood
    >>> short = {"resources.ray": False, "training.steps": 4, "training.evaluations": 1}
    >>> results = ray_ood.train("demo", out="run", method="erm", overrides=short)
    >>> with ray_ood.watch("run", wait=False) as server:
    ...     server.url
    'http://127.0.0.1:.../'
    """
    folder = Folder.at(run)
    if port is not None and not 0 <= port < 2**16:
        raise UserError(f"--port cannot be {port}. Give a number from 1024 to 65535.")
    observe(folder)  # It refuses a folder that holds no run.
    page = LivePage(folder, lambda: observe(folder), lambda: read_report_data(folder))
    server = PageServer(page.current, [_PORT, 0] if port is None else [port])
    say(f"Watching {folder} at {server.url}" + "\nPress Ctrl-C to stop watching." * wait)
    if wait:
        with server:
            server.wait()
    return server
