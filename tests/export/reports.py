"""Write manifests, run `bt-export evaluate`, and read what it wrote."""

import base64
import csv
import json
from html.parser import HTMLParser

from bt_export.cli.main import main


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(text[text.index("<body>") :])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]

    def handle_data(self, data):
        self.text += data

    @property
    def drawn_text(self):
        charts = [source.partition(",")[2] for source in self.sources if "svg" in source[:20]]
        return "".join(base64.b64decode(chart).decode() for chart in charts)


def manifest(path, rows):
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path


def evaluated(models, data, output, *more):
    assert main(["evaluate", *map(str, models), "--data", str(data), "--output", str(output), *map(str, more)]) == 0
    return json.loads((output / "report.json").read_text()), Page((output / "report.html").read_text())


def counts(measures):
    return {key: (one["hits"], one["count"]) for key, one in measures.items() if "hits" in one}
