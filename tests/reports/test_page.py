"""The page as a browser shows it."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from urllib.parse import unquote

import pytest

from ctaflow.reports import comparison_report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""
NAME = "<script>document.title = 'ran'</script>"

# Added to a copy of the page, to report what the browser made of it.
PROBE = """<script>addEventListener("load", () => {
  const found = {
    title: document.title,
    text: document.body.innerText,
    scripts: document.scripts.length,
    figures: Object.fromEntries([...document.images].map(image => [image.parentNode.id, image.naturalWidth])),
    fetched: performance.getEntriesByType("resource").map(entry => entry.name),
    overflows: document.documentElement.scrollWidth > innerWidth,
  };
  document.body.textContent = "FOUND" + encodeURIComponent(JSON.stringify(found)) + "END";
})</script>"""


@pytest.fixture(scope="module")
def page(comparison, tmp_path_factory):
    named = replace(
        comparison, case=replace(comparison.case, system=replace(comparison.case.system, name=NAME))
    )
    path = tmp_path_factory.mktemp("page") / "report.html"
    comparison_report(named).write_html(path, command="ctaflow compare --devices 4")
    return path


def test_the_page_refers_to_nothing_outside_itself(page):
    html = page.read_text()
    links = re.findall(r'(?:src|href)="([^"]{0,20})', html)
    assert links and all(link.startswith("data:") for link in links)
    assert "url(" not in html and "@import" not in html and "<script" not in html


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
def test_chromium_shows_every_part(page, comparison, tmp_path):
    probed = tmp_path / "probed.html"
    probed.write_text(page.read_text() + PROBE)
    flags = [*FLAGS.split(), "--window-size=600,900", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # it won't start as root otherwise
    command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path / 'profile'}", probed.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = json.loads(unquote(re.search('FOUND([^"]*)END', dom)[1]))

    assert NAME in found["title"] and found["scripts"] == 1
    assert list(found["figures"]) == ["ranking", "timeline", "breakdown"]
    assert min(found["figures"].values()) > 500
    for part in (comparison.verdict, "2048-4096-2048", "link.latency_us", "ctaflow compare --devices 4"):
        assert part in found["text"]
    assert not found["fetched"] and not found["overflows"]
