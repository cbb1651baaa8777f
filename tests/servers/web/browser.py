"""Headless Chromium and Firefox, which can reach nothing but loopback."""

import contextlib
import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

expect.set_options(timeout=30_000)
BROWSERS = ("chromium", "firefox")
VIEWPORT = {"width": 1360, "height": 860}
# The browsers belong to one event loop, so each test that takes a `page` must run in it.
IN_BROWSERS = [
    pytest.mark.slow,
    pytest.mark.timeout(180),
    pytest.mark.asyncio(loop_scope="session"),
]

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


async def launch(playwright, name):
    if name == "chromium":
        return await playwright.chromium.launch(
            executable_path=_installed("chromium", "chromium-browser"),
            args=[NO_LOOKUPS, "--no-proxy-server", "--disable-quic"],
        )
    return await playwright.firefox.launch(
        channel="moz-firefox",  # This drives a stock Firefox, over WebDriver BiDi.
        executable_path=_installed("firefox-esr", "firefox"),
        firefox_user_prefs=FIREFOX_PREFERENCES,
        env=os.environ | FIREFOX_VARIABLES,
    )


@contextlib.asynccontextmanager
async def watched(page):
    """A script's error, a refusal by the page's policy or a call to another host fails this."""
    troubles = []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            troubles.append(message.text)

    def on_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "data:", "about:blank")):
            troubles.append(request.url)

    def on_error(error):
        troubles.append(f"{error.message}\n{error.stack}")

    listeners = {"pageerror": on_error, "console": on_console, "request": on_request}
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        yield page
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        assert not troubles, troubles


@contextlib.asynccontextmanager
async def chromium(**context):
    """A page in a Chromium of its own, for screenshots and benchmarks."""
    async with (
        async_playwright() as playwright,
        await launch(playwright, "chromium") as browser,
        watched(await browser.new_page(**{"viewport": VIEWPORT} | context)) as page,
    ):
        yield page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True).first


def fact(within, name):
    return within.locator(f"dt:text-is('{name}') + dd")


def card(page, title):
    return page.locator(".card", has=page.locator("h2", has_text=title))
