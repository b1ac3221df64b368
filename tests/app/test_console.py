"""The console and the API's page, in Chromium."""

import importlib.util
import re
import shutil
from pathlib import Path

import numpy as np
import prometheus_client as prometheus
import pytest

from tests.app.servers import TOKEN, build_in_this_process, client_of, ok, problem, rebuild, serving
from tests.workspaces import build, opened

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need playwright")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        names = ("chromium", "chromium-browser", "google-chrome")
        path = next(filter(None, map(shutil.which, names)), driver.chromium.executable_path)
        if not Path(path).exists():
            pytest.skip("there is no browser: install Debian's chromium, or run `playwright install chromium`")
        with driver.chromium.launch(executable_path=path) as browser:
            yield browser


@pytest.fixture
def page(browser):
    """A tab. The test fails if a script throws, the policy is broken, or a request is meant for another host."""
    faults = []
    with browser.new_context(viewport={"width": 1400, "height": 1500}, timezone_id="UTC") as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda it: (faults.append(it.request), it.abort()))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
    assert not faults


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def sign_in(page, server, token=TOKEN):
    page.goto(f"{server.base_url}/console")
    page.get_by_label("Admin token").fill(token)
    press(page, "Sign in")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    press(page.get_by_role("dialog"), name)
    expect(page.get_by_role("dialog")).to_have_count(0)


def explain(page, ad):
    page.get_by_label("Ad id").fill(ad)
    press(page, "Explain")
    return page.locator("#explanation")


def generation_row(page, generation):
    return page.locator("#generation-list tr", has_text=generation)


def state(server):
    listing = ok(server.get("/admin/generations"))
    return listing["active"], listing["pinned"], listing["canary"]


def test_the_token_is_asked_for_and_kept_until_sign_out(page, supplied):
    with serving(supplied[0], api_token="reader") as server:
        sign_in(page, server, "reader")
        expect(page.get_by_role("alert")).to_have_text("That is not this service's admin token.")
        expect(page.locator("#console")).to_be_hidden()
        sign_in(page, server)
        expect(generation_row(page, "g000001")).to_contain_text("active")
        page.reload()
        page.get_by_label("as JSON").fill('{"features": {"3": 2.5}}')
        expect(page.get_by_label("Route")).to_have_value("retrieve")
        press(page, "Send")
        expect(page.locator("#explanation")).to_contain_text("Retrieval score 2.500")
        press(page, "Sign out")
        expect(page.get_by_label("Admin token")).to_be_visible()
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_generations_are_steered_only_after_a_confirmation(page, supplied, monkeypatch):
    build_in_this_process(monkeypatch)
    with serving(supplied[0]) as server:
        sign_in(page, server)
        expect(generation_row(page, "g000001")).to_contain_text("active")
        expect(page.locator("#rollback")).to_be_disabled()
        press(page, "Rebuild")
        page.get_by_label("Serve it if").uncheck()
        confirm(page, "Rebuild")
        expect(page.locator("#run-list")).to_contain_text(re.compile("r1succeeded.*g000002"))
        generation_row(page, "g000002").locator("summary").click()
        for gate in ok(server.get("/admin/rebuilds/r1"))["gates"]:
            expect(generation_row(page, "g000002").get_by_text(gate["detail"])).to_be_visible()

        press(page, "Swap to g000002")
        page.keyboard.press("Escape")
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert state(server) == ("g000001", False, None)

        press(page, "Canary g000002")
        page.get_by_label("Share of the requests").fill("25")
        confirm(page, "Set the canary")
        assert state(server) == ("g000001", False, {"generation": "g000002", "share": 0.25})
        page.locator("#arm select").select_option("canary")
        page.get_by_label("as JSON").fill('{"features": {}}')
        press(page, "Send")
        expect(page.locator("#answer-facts")).to_contain_text("from g000002")
        press(page, "End the canary")
        confirm(page, "End the canary")
        assert state(server) == ("g000001", False, None)

        press(page, "Swap to g000002")
        confirm(page, "Swap")
        assert state(server) == ("g000002", False, None)
        press(page, "Roll back")
        expect(page.get_by_role("dialog")).to_contain_text("Roll back to g000001?")
        confirm(page, "Roll back")
        assert state(server) == ("g000001", True, None)
        press(page, "Lift the pin")
        confirm(page, "Lift the pin")
        assert state(server) == ("g000001", False, None)

        ok(server.post("/admin/swap", json={"generation": "g000002"}))
        press(page, "Roll back")
        rebuild(server)  # while the dialog names g000001, a rollback comes to lead to g000002
        press(page.get_by_role("dialog"), "Roll back")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("g000002")
        assert state(server) == ("g000003", False, None)


def test_a_rejected_generation_must_be_forced_and_a_damaged_one_says_why_it_cannot_serve(page, supplied):
    root, vectors, _ = supplied
    with opened(root, gates={"min_overlap": 1}) as workspace:
        build(workspace)
        np.save(root / "in/vectors.npy", np.roll(vectors, 1, axis=0))
        build(workspace, force=False)
    (root / "generations/g000002/own_features.arrow").write_bytes(b"cut")
    with serving(root) as server:
        sign_in(page, server)
        dialog = page.get_by_role("dialog")
        press(page, "Swap to g000002")
        press(dialog, "Swap")
        expect(dialog.get_by_role("alert")).to_contain_text("own_features.arrow does not match its checksum")
        confirm(page, "Cancel")

        expect(generation_row(page, "g000003")).to_contain_text(re.compile("rejected.*✗ answers"))
        press(page, "Swap to g000003")
        expect(dialog).to_contain_text("gates.min_overlap")
        press(dialog, "Swap")
        expect(dialog.locator("input:invalid")).to_have_count(1)
        assert state(server)[0] == "g000001"
        page.get_by_label("Override the failed gates").check()
        confirm(page, "Swap")
        assert state(server)[0] == "g000003"


def test_the_schedule_is_edited_and_an_outage_is_shown(page, supplied):
    with serving(supplied[0]) as server:
        sign_in(page, server)
        expect(page.locator("#schedule")).to_contain_text("every 1 h")
        press(page, "Edit")
        page.get_by_label("Rebuild: an interval").fill("0 3 31 2 *")
        press(page, "Save")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("0 3 31 2 *")
        page.get_by_label("Rebuild: an interval").fill("30 4 1 1 *")
        page.get_by_label("Time zone").fill("Asia/Tokyo")
        confirm(page, "Save")
        expect(page.locator("#schedule li")).to_have_text(["Dec 31, 19:30:00 UTC"] * 5)
        press(page, "Edit")
        page.get_by_label("Rebuild: an interval").fill("5430")
        confirm(page, "Save")
        expect(page.locator("#schedule")).to_contain_text("every 1 h 30 min 30 s")
        press(page, "Pause")
        confirm(page, "Pause")
        schedule = ok(server.get("/admin/schedule"))
        assert (schedule["every_seconds"], schedule["cron"], schedule["paused"]) == (5430, None, True)
    expect(page.locator("#outage")).to_contain_text("The service did not answer.")
    expect(page.locator("#health")).to_have_text("unreachable")


def test_the_playground_shows_the_services_ads_and_explains_any_other(page, market):
    user = {"user_id": "u5", "age": 41, "placement": "search", "history": [{"ad": "a1"}, {"ad": "a2"}]}
    ok(market.put(f"/admin/ads/{2**53 + 1}", json={"targeting": {"field": "age", "lt": 18}}))
    ads = ok(market.post("/v1/recommend", json={"user": user, "k": 11}))["ads"]
    sign_in(page, market)
    for name, value in {**user, "history": "a1, a2"}.items():
        page.get_by_label(name, exact=True).fill(str(value))
    press(page, "Send")
    expect(page.locator("#answer .id")).to_have_text([ad["id"] for ad in ads[:10]])
    press(page, ads[2]["id"])
    expect(page.locator("#explanation h3")).to_have_text(f"{ads[2]['id']}returned at rank 3")
    expect(page.locator("#explanation")).to_contain_text(f"Value {ads[2]['value']:.3f}")

    expect(explain(page, ads[10]["id"])).to_contain_text(re.compile("eligible, not returned.*value ranks 11"))
    expect(explain(page, "none")).to_contain_text("not_found")
    page.get_by_label("as JSON").fill(f'{{"exclude": [{2**53 + 1}]}}')
    expect(explain(page, str(2**53 + 1))).to_contain_text(re.compile("not eligible.*targeting.*age.*excluded"))

    for text, message in {"{": "The JSON cannot be read", "[]": "must be an object", '{"kk": 1}': "kk"}.items():
        page.get_by_label("as JSON").fill(text)
        press(page, "Send")
        expect(page.locator("#answer").get_by_role("alert")).to_contain_text(message)
    expect(page.locator("#latency-legend")).to_contain_text(re.compile(r"p50 \d"))
    expect(page.locator("#stages")).to_contain_text("rank")
    expect(page.locator("#rate-plot path.accent")).to_have_attribute("d", re.compile(r"^M[\d. ]+h0L"))


def test_an_ad_that_holds_html_shows_as_text(page, supplied):
    ad = {"advertiser": MARKUP, "fields": {"title": MARKUP, "<b>": ["<i>"]}, "features": [MARKUP]}
    ad["targeting"] = {"not": {"field": "<u>", "in": [MARKUP]}}
    with serving(supplied[0]) as server:
        ok(server.post("/admin/ads", json={"ads": [{"id": MARKUP, **ad}]}))
        sign_in(page, server)
        expect(page.locator("#user-fields")).to_contain_text("<u>")
        request = page.evaluate("(name) => JSON.stringify({features: {[name]: 9}, user: {[name]: 1}})", MARKUP)
        page.get_by_label("as JSON").fill(request)
        press(page, "Send")
        expect(page.locator("#answer .id").first).to_have_text(MARKUP)
        expect(page.locator("#answer .clipped").first).to_contain_text(f"<i> · {MARKUP}")
        expect(page.locator("#answer .notice")).to_contain_text(MARKUP)
        for part in ("h3 code", ".bars dt", ".facts dd"):
            expect(page.locator(f"#explanation {part}", has_text=MARKUP).first).to_be_visible()
        page.get_by_label("<u>").fill(MARKUP)
        expect(explain(page, MARKUP).locator(".reason")).to_contain_text("<u>")
        assert page.locator("main").locator("img, script, u").count() == 0
        assert page.title() == "adframe console"
        # Should a later change parse data as HTML, the browser itself refuses.
        assert (
            page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }")
            == "TypeError"
        )


def test_rates_and_quantiles_come_from_the_difference_of_two_scrapes(page, supplied):
    registry = prometheus.CollectorRegistry()
    counter = prometheus.Counter("adframe_requests", "", ["route", "status", "arm"], registry=registry)
    histogram = prometheus.Histogram(
        "adframe_request_seconds", "", ["route", "arm"], registry=registry, buckets=(0.001, 0.01, 0.1)
    )

    def scrape_after(*groups):
        for times, route, status, arm, seconds in groups:
            for _ in range(times):
                counter.labels(route, status, arm).inc()
                histogram.labels(route, arm).observe(seconds)
        return prometheus.generate_latest(registry).decode()

    before = scrape_after((500, "/v1/retrieve", 200, "active", 0.05))
    after = scrape_after(
        (80, "/v1/retrieve", 200, "active", 0.005),
        (18, "/v1/recommend", 200, "canary", 0.05),
        (2, "/v1/score", 503, "", 7),
        (40, "/admin/ads/{id}", 404, "", 7),
    )
    script = """async (texts) => {
        const { between, parseMetrics, restarted } = await import("./console/metrics.js");
        const [a, b] = texts.map((text, place) => ({ time: 10 * place, samples: parseMetrics(text) }));
        const restarts = [restarted(a.samples, b.samples), restarted(b.samples, a.samples)];
        return [between(a, b), between(a, b, "canary"), between(b, { ...b, time: 20 }), restarts];
    }"""
    with serving(supplied[0]) as server:
        page.goto(f"{server.base_url}/console")
        both, canary, idle, restarts = page.evaluate(script, [before, after])
    expected = {"answered": 9.8, "refused": 0, "failed": 0.2, "p50": 0.006625, "p95": 0.085, "p99": 0.1}
    assert {name: both[name] for name in expected} == pytest.approx(expected)
    assert (canary["rate"], canary["p50"]) == pytest.approx((1.8, 0.055))
    assert idle["rate"] == 0
    assert np.isnan(idle["p50"])
    assert restarts == [False, True]


def test_the_api_page_works_with_no_other_host(page, supplied):
    pytest.importorskip("fastapi_offline")
    with serving(supplied[0]) as server:
        page.goto(f"{server.base_url}/docs")
        page.get_by_text("/readyz").click()
        press(page, "Try it out")
        press(page, "Execute")
        expect(page.locator(".live-responses-table")).to_contain_text("g000001")
        assert page.evaluate("ui.getConfigs().validatorUrl") is None


def test_pages_need_no_token_and_serve_only_their_own_files(supplied, monkeypatch):
    with serving(supplied[0], api_token="reader") as server, client_of(server.base_url.port, None) as stranger:
        for path in ("/", "/console/", "/console"):
            response = stranger.get(path, follow_redirects=True)
            assert response.url.path == "/console"
            assert response.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
            assert "unsafe" not in response.headers["content-security-policy"]
        for path in ("/console/none.js", "/console/..%2Fclient.py", "/console/%00", "/docs/core.py"):
            problem(stranger.get(path), 404)
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
        problem(stranger.get("/docs"), 404, "fastapi-offline", "/openapi.json")
