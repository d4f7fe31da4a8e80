import json
import re
from itertools import pairwise

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.support.browser import chromium, emulate
from tests.support.planning import output_of, write_inputs, write_model
from tests.support.server import wait_for

SWEEP = "--device-cache 256KiB,512KiB,2MiB --policy lru"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    write_inputs(tmp_path)

    def show(options, **others):
        output = output_of(tmp_path, f"{options} --html plan.html --json", **others)
        emulate(browser)
        browser.get((tmp_path / "plan.html").as_uri())
        assert browser.get_log("browser") == []
        return json.loads(output)

    return show


def find(within, selector):
    return within.find_elements(By.CSS_SELECTOR, selector)


def texts(within, selector):
    return [element.text for element in find(within, selector)]


def places(browser, selector):
    """Of the elements' centres as drawn, in fractions of the plot from its bottom left."""
    script = """return [...document.querySelectorAll(arguments[0])].map(element => {
        const box = element.getBoundingClientRect();
        const plot = element.closest(".plot > svg").getBoundingClientRect();
        return [(box.x + box.width / 2 - plot.x) / plot.width,
                (plot.bottom - box.y - box.height / 2) / plot.height];
    }).flat()"""
    return pytest.approx(browser.execute_script(script, selector), abs=0.003)


def test_curve_is_drawn_to_scale_beside_the_clairvoyant(show, browser):
    plan = show(f"{SWEEP},clairvoyant")
    assert [run["policy"] for run in plan["runs"]] == ["lru", "clairvoyant"] * 3
    assert texts(browser, "#curves .legend > *") == ["lru", "clairvoyant"]
    labels = ["0", "500", "1k", "1.5k", "256 KiB", "512 KiB", "2 MiB"]
    assert texts(browser, ".plot text") == labels
    assert places(browser, ".policy0 circle") == [0, 1044 / 1500, 1 / 3, 532 / 1500, 1, 532 / 1500]
    assert places(browser, ".policy0 polyline") == [0.5, (1044 + 532) / 2 / 1500]
    assert len(find(browser, ".policy1 circle")) == 3
    assert "clairvoyant is not a bound" in texts(browser, "body")[0]
    assert texts(browser, "tr")[1] == "256 KiB lru 0.0% 532 512 104 ms"


def test_host_sweep_has_a_chart_for_each_device_size(show, browser):
    show("--device-cache 128KiB,256KiB --host-cache 0,512KiB,1MiB --policy lru")
    assert texts(browser, "figcaption") == [
        f"Host cache (log scale), beside {size} KiB device" for size in (128, 256)
    ]
    assert texts(browser, "figure:first-child text")[-3:] == ["none", "512 KiB", "1 MiB"]
    assert "Traffic of the lower tiers" in texts(browser, "h2")


def test_one_size_has_bars_by_cause_and_no_curve(show, browser):
    show("--device-cache 256KiB --policy lru")
    assert not find(browser, "svg")
    bar = find(browser, ".bar")[0]
    shares = [part.rect["width"] / bar.rect["width"] for part in find(bar, ".new, .evicted")]
    assert shares == pytest.approx([532 / 1044, 512 / 1044], abs=0.003)


def test_target_is_stated_and_drawn(show, browser):
    show(f"{SWEEP} --target-hit-rate 49%")
    assert texts(browser, "#targets dl > *") == ["lru", "512 KiB device gives 49.04%"]
    assert places(browser, "line.target") == [0.5, 0.51 * 1044 / 1500]


def test_names_stay_text(show, browser, tmp_path):
    name = "<img\tsrc=x>\"'&amp;"
    (tmp_path / "trace.jsonl").rename(tmp_path / f"{name}\udcff")
    (tmp_path / "<img>.py").write_text("from warmturn.policy import Policy")
    show(f"{SWEEP},<img>.py:Policy --target-hit-rate 0.4", trace=f"{name}\udcff")
    assert not find(browser, "img")
    assert "<img?src=x>\"'&amp;?" in find(browser, "header")[0].text
    assert "<img>.py:Policy" in texts(browser, "#curves .legend > *")


def test_page_refers_to_nothing_outside_it(show, tmp_path):
    show(SWEEP)
    page = (tmp_path / "plan.html").read_text()
    assert re.findall(r"(?:src|href)=\S*|url\(|@import|<script", page) == ['href="data:,">']


def test_page_fits_a_phone_and_follows_its_theme(show, browser):
    sizes = ",".join(f"{100 * 2**power}KiB" for power in range(9))
    show(f"--device-cache {sizes} --host-cache 1MiB --disk-cache 1MiB --replay closed-loop")
    backgrounds = set()
    for scheme in ("light", "dark"):
        emulate(browser, width=360, scheme=scheme)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
        backgrounds.add(find(browser, "body")[0].value_of_css_property("background-color"))
    assert len(backgrounds) == 2
    labels = [label.rect for label in find(browser, "text[text-anchor=middle]")]
    assert len(labels) > 2
    assert all(a["x"] + a["width"] < b["x"] for a, b in pairwise(labels))


def test_hybrid_model_with_lower_tiers_works_by_keyboard_and_on_a_phone(show, browser, tmp_path):
    kinds = ["linear_attention", "full_attention"]
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    write_model(tmp_path, "qwen3_next", layers=2, layer_types=kinds, **heads)
    plan = show("--device-cache 256KiB,2MiB --host-cache 1MiB --disk-cache 8MiB --policy lru")
    emulate(browser, width=360, height=740)
    assert "recurrent" in find(browser, "header")[0].text
    assert texts(browser, "#hit-rate")[0].startswith("Reused tokens over all prompt tokens")
    assert min(bar.rect["width"] for bar in find(browser, ".bar")) > 280

    def shown():
        return [text for text in texts(browser, "foreignObject p") if text]

    def press(*keys):
        ActionChains(browser).send_keys(*keys).perform()
        return browser.switch_to.active_element

    assert shown() == []
    read = []
    for _ in plan["runs"]:
        label = press(Keys.TAB).accessible_name
        assert shown() == [label]
        read.append((label.partition(",")[0], label.rpartition("hit rate ")[2]))
    assert sorted(read) == sorted((run["policy"], f"{run['hit_rate']:.1%}") for run in plan["runs"])
    table = press(Keys.TAB, Keys.TAB)
    assert table.accessible_name == "Traffic of the lower tiers"
    assert table.value_of_css_property("outline-style") == "solid"
    press(Keys.ARROW_RIGHT)
    wait_for(lambda: table.get_property("scrollLeft"))

    point = find(browser, ".policy0 circle")[0]
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", point)
    ActionChains(browser).click(point).perform()
    assert shown() == [point.accessible_name]
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
