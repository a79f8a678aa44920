from benchmarks.hopper import report


def test_the_page_shows_the_recorded_results():
    page = report.PAGE.read_text()
    assert all(make_table() in page for make_table in report.TABLES.values())
    assert report.with_tables(page) == page


def test_every_recorded_case_was_right():
    results = report.load("layer") + report.load("wide")
    assert len(results) > 68
    assert all(result["error"] <= result["tolerance"] for result in results)
