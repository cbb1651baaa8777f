"""Spotify: how long one genre plays across playlists that overlap."""

from typing import Any

from forkgym_envs.appworld.starter.catalog import ARTISTS, Song
from forkgym_envs.appworld.starter.people import Person
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in

TITLES = ("Commute", "Cooking", "Deep Work", "Long Run", "Rainy Day", "Sunday", "Late Night", "Gym")


def pose(stage: Stage) -> Problem:
    rng, genre = stage.rng, stage.vary(list(ARTISTS))
    of_genre = stage.shuffled([song for song in stage.base.songs if song.genre == genre])
    the_rest = [song for song in stage.base.songs if song.genre != genre]
    # Fewer favourites than places for them, so some are in several playlists.
    favourites, unlisted = of_genre[:11], of_genre[11:]
    listed: set[Song] = set()
    for title in rng.sample(TITLES, 7):
        songs = rng.sample(favourites, 2) + rng.sample(the_rest, rng.randint(2, 5))
        add_playlist(stage, stage.me, title, songs)
        listed.update(songs)
    add_playlist(stage, stage.others[0], f"Best of {genre}", unlisted[:4])
    for song in stage.shuffled(favourites[:3] + unlisted[:3]):
        add("spotify.UserLibrarySong", user_id=stage.me.id, song_id=song.id)
    return Problem(
        f"How many seconds would it take to play all the {genre} songs that are in my Spotify "
        "playlists? A song that is in several playlists is played only once.",
        given={"genre": genre},
        answer=sum(song.seconds for song in listed if song.genre == genre),
    )


def add_playlist(stage: Stage, owner: Person, title: str, songs: list[Song]) -> None:
    made = stage.days_ago(10, 300)
    playlist = add(
        "spotify.Playlist", user_id=owner.id, title=title, is_public=True, created_at=made
    )
    for song in stage.shuffled(songs):
        add("spotify.PlaylistSong", playlist_id=playlist, song_id=song.id, added_at=made)


def solve(apis: Any, genre: str) -> None:
    playlists = every_page(apis.spotify.show_playlist_library, **log_in(apis, "spotify"))
    listed = {song_id for playlist in playlists for song_id in playlist["song_ids"]}
    songs = every_page(apis.spotify.search_songs, genre=genre)
    seconds = sum(song["duration"] for song in songs if song["song_id"] in listed)
    apis.supervisor.complete_task(answer=seconds)


SCENARIO = Scenario("playtime", difficulty=1, pose=pose, solve=solve)
