import re

from benchmarks.hopper import report


def test_the_page_shows_the_recorded_results():
    page = report.PAGE.read_text()
    assert all(make_table() in page for make_table in report.TABLES.values())
    assert report.with_tables(page) == page


def test_every_recorded_case_was_right():
    results = report.load("layer") + report.load("layer_h200") + report.load("wide")
    assert len(results) > 2 * 68
    assert all(result["error"] <= result["tolerance"] for result in results)


def test_the_readme_repeats_the_summary():
    readme = (report.PAGE.parents[1] / "README.md").read_text()
    rows = [re.findall(r"\d\.\d\d", line) for line in report.summary_table().splitlines()[2:]]
    columns = list(zip(*rows, strict=True))
    assert len(columns) == 3
    assert all(f"| {' | '.join(column)} |" in readme for column in columns)
