"""Headless Chromium, driven by selenium."""

import json
import os
import shutil
from contextlib import closing, contextmanager

import pytest
import websocket
from selenium import webdriver

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    # It has no business with any host but the test's.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    """Skips the test without a browser. Given no paths, selenium would download one."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program, driver = (
        next(filter(None, map(shutil.which, names)), None),
        shutil.which("chromedriver"),
    )
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH (Debian: chromium, chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it refuses to start as root otherwise
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def emulate(browser, width=1280, height=900, scheme="light", scale=1):
    metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def open_and_cancel_the_password_box(browser, url):
    """Returns whether there was a box. Selenium's own commands cannot hear of one."""
    address = browser.capabilities["goog:chromeOptions"]["debuggerAddress"]
    tab = f"ws://{address}/devtools/page/{browser.current_window_handle}"
    options = {"timeout": 60, "suppress_origin": True, "http_no_proxy": ["*"]}
    was_asked = False
    with closing(websocket.create_connection(tab, **options)) as connection:

        def send(method, **parameters):
            connection.send(json.dumps({"id": 1, "method": method, "params": parameters}))

        send("Page.enable")
        send("Fetch.enable", handleAuthRequests=True)
        send("Page.navigate", url=url)
        while True:
            match json.loads(connection.recv()):
                case {"method": "Fetch.requestPaused", "params": {"requestId": request}}:
                    send("Fetch.continueRequest", requestId=request)
                case {"method": "Fetch.authRequired", "params": {"requestId": request}}:
                    answer = {"response": "CancelAuth"}
                    send("Fetch.continueWithAuth", requestId=request, authChallengeResponse=answer)
                    was_asked = True
                case {"method": "Page.loadEventFired"}:
                    return was_asked
