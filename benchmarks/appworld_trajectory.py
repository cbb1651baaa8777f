"""The episode that the AppWorld benchmark plays: one starter task, solved as an agent would."""

TASK = "setlist_1"

STEPS = [
    "print(apis.api_docs.show_app_descriptions())",
    """\
print(apis.api_docs.show_api_descriptions(app_name="simple_note"))
print(apis.api_docs.show_api_doc(app_name="simple_note", api_name="search_notes"))
""",
    """\
me = apis.supervisor.show_profile()
passwords = {a["account_name"]: a["password"] for a in apis.supervisor.show_account_passwords()}
print(me)
""",
    "print(apis.simple_note.search_notes(query='vote'))",  # Refused: it has not logged in.
    """\
def log_in(app):
    return apis[app].login(username=me["email"], password=passwords[app])["access_token"]

notes_token, spotify_token = log_in("simple_note"), log_in("spotify")
""",
    """\
notes, page_index = [], 0
while page := apis.simple_note.search_notes(
    access_token=notes_token, page_index=page_index, page_limit=10
):
    notes += page
    page_index += 1
print([note["title"] for note in notes])
""",
    """\
note_id = next(note["note_id"] for note in notes if note["title"] == "Road Trip song vote")
ballot = apis.simple_note.show_note(note_id=note_id, access_token=notes_token)["content"]
print(ballot)
""",
    """\
print(apis.spotify.show_account(access_token=spotify_token))
print(apis.spotify.show_playlist_library(access_token=spotify_token))
print(apis.spotify.show_song_library(access_token=spotify_token))
print(apis.api_docs.show_api_descriptions(app_name="spotify"))
for name in ("search_songs", "create_playlist", "add_song_to_playlist"):
    print(apis.api_docs.show_api_doc(app_name="spotify", api_name=name))
""",
    """\
song_ids = []
for title, voters in re.findall(r'"(.+)" by .+: (.+)', ballot):
    if len(voters.split(", ")) >= 4:
        found = apis.spotify.search_songs(query=title)
        song_ids.append(next(song["song_id"] for song in found if song["title"] == title))
print(song_ids)
""",
    """\
made = apis.spotify.create_playlist(
    title="Road Trip Mix", is_public=False, access_token=spotify_token
)
for song_id in song_ids:
    print(apis.spotify.add_song_to_playlist(
        playlist_id=made["playlist_id"], song_id=song_id, access_token=spotify_token
    ))
""",
    """\
print(apis.spotify.show_playlist(playlist_id=made["playlist_id"], access_token=spotify_token))
for song_id in song_ids:
    print(apis.spotify.show_song(song_id=song_id)["title"])
""",
    "print(apis.supervisor.show_active_task())\napis.supervisor.complete_task()",
]
