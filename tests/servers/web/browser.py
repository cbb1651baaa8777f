"""Headless Chromium and Firefox, which can reach nothing but loopback."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile

from playwright.async_api import async_playwright, expect

expect.set_options(timeout=30_000)
BROWSERS = ("chromium", "firefox")

NO_LOOKUPS = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
# Firefox calls Mozilla and Google unless these are off.
BACKGROUND_TRAFFIC = [
    "app.normandy.enabled",
    "app.shield.optoutstudies.enabled",
    "app.update.auto",
    "browser.discovery.enabled",
    "browser.ml.enable",
    "browser.newtabpage.enabled",
    "browser.newtab.preload",
    "browser.region.update.enabled",
    "browser.safebrowsing.blockedURIs.enabled",
    "browser.safebrowsing.downloads.enabled",
    "browser.safebrowsing.malware.enabled",
    "browser.safebrowsing.phishing.enabled",
    "browser.safebrowsing.update.enabled",
    "browser.search.update",
    "browser.topsites.contile.enabled",
    "browser.translations.enable",
    "browser.urlbar.quicksuggest.enabled",
    "datareporting.healthreport.uploadEnabled",
    "datareporting.policy.dataSubmissionEnabled",
    "datareporting.usage.uploadEnabled",
    "dom.push.connection.enabled",
    "extensions.blocklist.enabled",
    "extensions.getAddons.cache.enabled",
    "extensions.systemAddon.update.enabled",
    "extensions.update.enabled",
    "identity.fxaccounts.enabled",
    "media.gmp-manager.updateEnabled",
    "messaging-system.rsexperimentloader.enabled",
    "network.captive-portal-service.enabled",
    "network.connectivity-service.enabled",
    "network.prefetch-next",
    "toolkit.telemetry.enabled",
    "toolkit.telemetry.shutdownPingSender.enabled",
    "toolkit.telemetry.unified",
]
FIREFOX_PREFERENCES = dict.fromkeys(BACKGROUND_TRAFFIC, False) | {
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.server": "",
    # Whatever the lists miss can look up no name, by DNS, over HTTPS or through a proxy.
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    # Spare processes and one for each site only slow the tests.
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
}
# With this, Firefox aborts before it connects to another host, and obeys services.settings.server.
FIREFOX_VARIABLES = {"MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1", "MOZ_CRASHREPORTER_DISABLE": "1"}


def _installed(package, *other_names):
    program = next(filter(None, map(shutil.which, [package, *other_names])), None)
    assert program, f"These tests need a browser. Install it, as with: apt-get install {package}"
    return program


def _launch_options(name):
    if name == "chromium":
        flags = [NO_LOOKUPS, "--no-proxy-server", "--disable-quic"]
        return {"executablePath": _installed("chromium", "chromium-browser"), "args": flags}
    return {
        "channel": "moz-firefox",  # This drives a stock Firefox, over WebDriver BiDi.
        "executablePath": _installed("firefox-esr", "firefox"),
        "firefoxUserPrefs": FIREFOX_PREFERENCES,
    }


@contextlib.contextmanager
def running(name):
    """Start a browser that many tests can share, and give its name and address."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump(_launch_options(name) | {"host": "127.0.0.1"}, config)
        config.flush()
        command = ["-m", "playwright", "launch-server", "--browser", name, "--config", config.name]
        with subprocess.Popen(
            [sys.executable, *command],
            env=os.environ | FIREFOX_VARIABLES,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        ) as server:
            try:
                address = server.stdout.readline().strip()
                assert address.startswith("ws://127.0.0.1:"), f"{name} did not start."
                yield name, address
            finally:
                os.killpg(server.pid, signal.SIGINT)  # Playwright closes the browser, and exits.
                server.stdout.read()


@contextlib.asynccontextmanager
async def new_page(name, address, **context):
    """A page. A script's error, a refusal by its policy or a call to another host fails it."""
    async with async_playwright() as playwright:
        browser = await playwright[name].connect(address)
        page = await browser.new_page(**{"viewport": {"width": 1360, "height": 860}} | context)
        troubles = []

        def on_console(message):
            if message.type == "error" and "Failed to load resource" not in message.text:
                troubles.append(message.text)

        def on_request(request):
            if not request.url.startswith(("http://127.0.0.1:", "data:")):
                troubles.append(request.url)

        page.on("pageerror", lambda error: troubles.append(f"{error.message}\n{error.stack}"))
        page.on("console", on_console)
        page.on("request", on_request)
        try:
            yield page
        finally:
            await page.context.close()
            await browser.close()
            assert not troubles, troubles


@contextlib.asynccontextmanager
async def chromium(**context):
    """A page in a Chromium of its own, for screenshots and benchmarks."""
    with running("chromium") as browser:
        async with new_page(*browser, **context) as page:
            yield page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True).first


def fact(within, name):
    return within.locator(f"dt:text-is('{name}') + dd")
