"""The page shows images, and only those that a message holds as raster data."""

from playwright.async_api import expect
from tests.analysis.groups import group, rollout, save
from tests.images.samples import SHAPES, noise, saved
from tests.servers.web.browser import IN_BROWSERS, button, link
from tests.servers.web.serving import site, viewing

from forkgym.images.parts import data_url, url_part

pytestmark = IN_BROWSERS


async def expect_images(page, count, width=96):
    await expect(images := page.locator("main img")).to_have_count(count)
    for image in await images.all():
        await expect(image).to_have_js_property("naturalWidth", width)


async def test_images_are_in_conversations_tokens_trees_and_play(page, tmp_path):
    async with site(tmp_path, [SHAPES], lambda _, s: str((s.seed or 0) % 5), images=True) as web:
        run, _ = await web.finished("shapes", limit=1, group_size=1)
        await page.goto(f"{web.url}/#group?run={run}&number=0")
        await expect_images(page, 2)
        await button(page, "Tokens").click()
        await expect(folds := button(page, "Show 9 image tokens")).to_have_count(2)
        await expect_images(page, 2)
        await expect(page.locator(".tokens")).not_to_contain_text("<|image_pad|>")
        await folds.first.click()
        await expect(page.locator(".image").first).to_have_text("<|image_pad|>" * 9)

        await link(page, "Replay in Play").click()
        await expect(button(page, "Fork at turn 1")).to_be_visible()
        await expect_images(page, 2)
        await expect(page.locator(".notice")).to_have_count(0)
        await button(page, "Reset").click()
        await expect_images(page, 1)
        await button(page, "Let the model act").click()
        await expect_images(page, 2)

        run, _ = await web.finished("shapes", limit=1, sampler="mcts", width=2)
        await page.goto(f"{web.url}/#tree?run={run}&number=0")
        await expect(page.locator(".diagram")).to_be_visible()
        await expect_images(page, 2)


async def test_only_raster_data_is_shown(page, tmp_path):
    svg = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>'
    refused = [data_url(svg, "image/svg+xml"), data_url(svg, "image/png"), "/web/icon.svg?mine"]
    shown = [data_url(saved(noise(), kind)) for kind in ("PNG", "JPEG", "WEBP", "GIF")]
    urls, requested = refused + shown, []
    spans = [{"start": at, "end": at + 1, "url": url} for at, url in enumerate(urls)]
    sequence = {"token_ids": [5] * 8, "loss_mask": [0] * 7 + [1], "logprobs": [0] * 8}
    messages = [{"role": "user", "content": [*map(url_part, urls)]}]
    member = rollout(1, messages=messages, sequences=[sequence | {"images": spans}])
    file = save([group("a", [member])], tmp_path / "a.jsonl")
    page.on("request", lambda request: requested.append(request.url))
    async with viewing(file) as url:
        await page.goto(url)
        await link(page, "Rollouts").click()
        await link(page, "a").click()
        for view in (".message", ".tokens"):
            await expect(page.locator(f"{view} .unshown")).to_have_count(3)
            await expect_images(page, 4, width=56)
            await button(page, "Tokens").click()
    assert not [url for url in requested if "mine" in url]
