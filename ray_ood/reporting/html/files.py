"""Writes the page and its tables, over nothing but an earlier report."""

from collections.abc import Sequence

from ray_ood.data.dataset import Dataset
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder
from ray_ood.reporting.html.page import render_page
from ray_ood.reporting.html.paths import Shortener
from ray_ood.reporting.html.sheets import FORMATS, sheets
from ray_ood.reporting.report_data import ReportData, standings

PAGE, TABLES = "report.html", "tables"
_PAGE_MARK, _TABLES_MARK = b'<meta name="generator" content="ray-ood">', f"{TABLES}/.ray-ood"


class NotOurs(UserError):
    def __init__(self, place: Folder) -> None:
        super().__init__(f"ray-ood did not write {place}, so it will not replace it. Move it away.")


def write_page(file: Folder, page: bytes) -> None:
    if file.has() and _PAGE_MARK not in file.read(""):
        raise NotOurs(file)
    file.write("", page)


def write_report(
    target: Folder,
    reports: Sequence[ReportData],
    sources: Sequence[Dataset | None] = (),
    tables: bool = True,
) -> None:
    if tables and (target / TABLES).names() and not target.has(_TABLES_MARK):
        raise NotOurs(target / TABLES)
    ranked = standings(reports)
    write_page(target / PAGE, render_page(reports, ranked, sources))
    if not tables:
        return
    target.write(_TABLES_MARK, b"")
    shorten = Shortener(reports)
    for name, whole in sheets(reports, ranked).items():
        sheet = whole.with_text(shorten)
        for suffix, spell in FORMATS.items():
            if not sheet.rows:
                target.delete(f"{TABLES}/{name}.{suffix}")
            elif suffix == "csv" or not sheet.is_long:
                target.write(f"{TABLES}/{name}.{suffix}", spell(sheet).encode())
