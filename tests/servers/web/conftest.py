"""Runs each test that takes a `page` in every browser. `-k firefox` picks one."""

import contextlib

import pytest_asyncio
from playwright.async_api import async_playwright
from tests.servers.web.browser import BROWSERS, VIEWPORT, launch, watched


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def tab_of():
    """Gives one tab of each browser to all tests, since a new window costs more than most tests."""
    async with async_playwright() as playwright, contextlib.AsyncExitStack() as stack:
        browsers, tabs = {}, {}

        async def tab_of(name):
            if name not in browsers or not browsers[name].is_connected():
                browsers[name] = await stack.enter_async_context(await launch(playwright, name))
                tabs.pop(name, None)
            if name not in tabs or tabs[name].is_closed():
                tabs[name] = await browsers[name].new_page(viewport=VIEWPORT)
            return tabs[name]

        yield tab_of


@pytest_asyncio.fixture(params=BROWSERS, loop_scope="session")
async def page(request, tab_of):
    loops = [mark.kwargs.get("loop_scope") for mark in request.node.iter_markers("asyncio")]
    assert "session" in loops, "Mark this test with IN_BROWSERS. In another event loop, it hangs."
    failures = request.session.testsfailed
    async with watched(await tab_of(request.param)) as page:
        yield page
        if request.session.testsfailed > failures:  # It may have left a dialog or a listener.
            await page.context.close()
        else:
            await page.goto("about:blank")
            if page.viewport_size != VIEWPORT:
                await page.set_viewport_size(VIEWPORT)
