import json

import pytest

from ctaflow.sim.inputs.models import read_decoder


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes, exactly as given, to a file in the test's own folder."""

    def write(content, name="input.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        return path

    return write


SAVED_AS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": str.rstrip,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "stray spaces": lambda text: "".join(f"  {line} \n" for line in text.splitlines()),
    "title": lambda text: f"Results for Zoë, week 12\nDraft\n\n{text}",
    "upper case": lambda text: text.upper(),
    "colours": lambda text: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()),
    "fenced": lambda text: f"```text\n{text}```\n",
}


@pytest.fixture(params=SAVED_AS)
def resave(request):
    """Each way in which an editor or a person changes a file of any format, and not its meaning."""
    return SAVED_AS[request.param]


@pytest.fixture
def decoder_of(write):
    """Reads a config, given as a dict, as a whole decoder with its notes."""
    return lambda config, **options: read_decoder(write(json.dumps(config), "config.json"), **options)
