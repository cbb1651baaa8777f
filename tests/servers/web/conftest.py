"""Runs each test that takes a `page` in every browser. `-k firefox` picks one."""

import pytest
from tests.servers.web.browser import BROWSERS, new_page, running


@pytest.fixture(scope="package", params=BROWSERS)
def browser(request):
    with running(request.param) as started:
        yield started


@pytest.fixture
async def page(browser):
    async with new_page(*browser) as page:
        yield page
