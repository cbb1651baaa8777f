"""Simple Note and Spotify: make a playlist of the songs that won a vote."""

import re
from collections.abc import Iterator
from typing import Any

from forkgym_envs.appworld.starter.catalog import Song
from forkgym_envs.appworld.starter.grading import Changes, Check
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in

EVENTS = ("Housewarming", "Road Trip", "Reunion", "Rooftop Party", "Farewell Dinner")
OTHER_NOTES = {
    "Packing list": "Charger, rain jacket, passport, a paperback.",
    "Soup": "Two leeks, four potatoes, stock. Simmer for half an hour.",
    "Gift ideas": "A plant, concert tickets, a good torch.",
    "Flat repairs": "The hall light flickers and the tap drips.",
    "Books to borrow": "Something on tides, something on bread.",
}


def pose(stage: Stage) -> Problem:
    rng, event, least = stage.rng, stage.vary(EVENTS), stage.vary((2, 3, 4))
    title, playlist = f"{event} song vote", f"{event} Mix"
    songs = rng.sample(stage.base.songs, 14)
    tallies = [least, least - 1] + [rng.randint(least, 5) for _ in range(rng.randint(4, 6))]
    tallies += [rng.randint(1, least - 1) for _ in songs[len(tallies) :]]
    ballot = list(zip(songs, stage.shuffled(tallies), strict=True))
    unrelated = rng.choice([other for other in EVENTS if other != event])
    notes = {
        title: write_ballot(stage, ballot),
        f"{title} (first round)": write_ballot(stage, [(s, rng.randint(1, 5)) for s in songs[3:]]),
        f"{unrelated} song vote": write_ballot(stage, [(s, 5) for s in stage.base.songs[::17]]),
        **OTHER_NOTES,
    }
    for note_title, content in stage.shuffled(list(notes.items())):
        written = stage.days_ago(1, 40)
        add(
            "simple_note.Note",
            user_id=stage.me.id,
            title=note_title,
            content=content,
            pinned=False,
            created_at=written,
            updated_at=written,
        )
    old = add("spotify.Playlist", user_id=stage.me.id, title=f"{unrelated} Mix")
    for song in songs[:3]:
        add("spotify.PlaylistSong", playlist_id=old, song_id=song.id)
    return Problem(
        f'My note "{title}" in Simple Note lists songs and who voted for each. Create a private '
        f'Spotify playlist called "{playlist}" with just the songs that got {least} or more votes.',
        given={"title": title, "playlist": playlist, "least": least},
        expected={
            "playlist": [stage.me.id, playlist, False],
            "songs": [song.id for song, votes in ballot if votes >= least],
        },
    )


def write_ballot(stage: Stage, ballot: list[tuple[Song, int]]) -> str:
    voters = [person.first_name for person in stage.others[:7]]
    return "\n".join(
        f'- "{song.title}" by {song.artist}: {", ".join(stage.rng.sample(voters, votes))}'
        for song, votes in ballot
    )


def solve(apis: Any, title: str, playlist: str, least: int) -> None:
    notes, spotify = log_in(apis, "simple_note"), log_in(apis, "spotify")
    found = every_page(apis.simple_note.search_notes, **notes)
    note_id = next(note["note_id"] for note in found if note["title"] == title)
    ballot = apis.simple_note.show_note(note_id=note_id, **notes)["content"]
    created = apis.spotify.create_playlist(title=playlist, is_public=False, **spotify)
    for name, voters in re.findall(r'"(.+)" by .+: (.+)', ballot):
        if len(voters.split(", ")) >= least:
            matches = apis.spotify.search_songs(query=name)
            apis.spotify.add_song_to_playlist(
                playlist_id=created["playlist_id"],
                song_id=next(match["song_id"] for match in matches if match["title"] == name),
                **spotify,
            )
    apis.supervisor.complete_task()


def judge(changes: Changes, expected: dict[str, Any]) -> Iterator[Check]:
    yield Check(
        "one private playlist is created, with the right title",
        changes.added("spotify.Playlist", "user_id", "title", "is_public"),
        [expected["playlist"]],
    )
    created = changes.added("spotify.Playlist", "id")
    entries = changes.added("spotify.PlaylistSong", "playlist_id", "song_id")
    yield Check(
        "exactly the winning songs are added, and only to it",
        [[song, [playlist] in created] for playlist, song in entries],
        [[song, True] for song in expected["songs"]],
    )


SCENARIO = Scenario(
    "setlist",
    difficulty=2,
    pose=pose,
    solve=solve,
    judge=judge,
    may_change=("+spotify.Playlist", "+spotify.PlaylistSong"),
)
