import dataclasses

from comap_jax.data.episode import Episode, Step, Text
from comap_jax.evaluation.report.page import Exhibit, _charts, marked, render
from tests.evaluation.browser import opened
from tests.evaluation.runs import result

HOSTILE = '</samp><script>document.title="run"</script><img src="missing.png">{{ 7 * 7 }}<|im_end|>'


def said(text):
    return Text(text, (1,))


def test_chromium_shows_each_decision_with_its_errors_marked_and_text_as_text(tmp_path):
    revised = Step(
        *map(said, ("go sink", "go table", "At table. You see egg.")),
        refined=said("go sink"),
        p=0.9,
        q=0.75,
        revised=True,
        draft_outcome=said("At table. You see mug."),
        observation=said("At sink."),
    )
    hostile = Step(*[said(HOSTILE)] * 5, observation=said(HOSTILE + "\x1b[2J"))
    exhibit = Exhibit(result(0, "01"), [], {"Test episodes": [Episode(HOSTILE, said(HOSTILE), (revised, hostile))]})
    path = tmp_path / "report.html"
    path.write_text(render({"full": [exhibit], HOSTILE: [Exhibit(result(0, "11"), [], {})]}), encoding="utf-8")

    with opened(path) as (page, requests):
        assert page.locator(".comparison tr").last.locator("td").all_inner_texts()[:2] == [HOSTILE, "100.0"]
        assert page.locator("figure", has_text="Success").locator("polyline").count() == 2
        assert not page.locator(".steps").is_visible()
        page.locator(".run > summary").first.click()
        page.locator(".episode > summary").click()

        first, second = (page.locator(".steps tr").nth(row) for row in (1, 2))
        assert [" ".join(cell.split()) for cell in first.locator("td").all_inner_texts()] == [
            *("go table", "At table. You see egg. really At table. You see mug."),
            *("p = 0.90, q = 0.75 go sink", "revised go sink", "At sink."),
        ]
        assert first.locator("mark").all_inner_texts() == ["egg", "mug"]
        assert second.locator("samp").all_inner_texts() == [*[HOSTILE] * 5, HOSTILE + r"\x1b[2J"]
        assert (page.locator("script, img").count(), requests) == (0, [path.as_uri()])


def test_long_texts_are_marked_between_what_they_share_at_both_ends():
    wall = " wall" * 4000
    assert marked(f"{wall} egg{wall}", f"{wall} mud{wall}") == [(f"{wall} ", False), ("egg", True), (wall, False)]
    assert marked(wall, wall) == [(wall, False)]


def test_success_is_plotted_against_the_minutes_that_each_round_had_cost_by_its_end():
    def exhibit(scale):
        spent = [("imitation", "training_seconds", 60), ("round_1", "seconds", 30), ("round_1", "training_seconds", 90)]
        rounds = [{"round": number, "success_rate": rate} for number, rate in enumerate((0.25, 0.75))]
        training = [{"stage": stage, name: scale * seconds} for stage, name, seconds in spent]
        return Exhibit(dataclasses.replace(result(0, "01"), rounds=rounds), training, {})

    (chart,) = (it for it in _charts({"full": [exhibit(1), exhibit(3)]}) if it.title == "Success against compute")
    assert chart.lines[0].points == [(2.0, 0.25), (6.0, 0.75)]
