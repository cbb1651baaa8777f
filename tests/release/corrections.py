"""The wrong results in a release's recording, each with the right one."""


def corrected(release, data):
    if release == "0.1.0":
        searched = data["reported"]["summaries"][1]
        # These rewards lie between 0 and 1, and the recorded interval ends at 1.03.
        assert searched["reward_interval"][1] > 1
        searched["reward_interval"] = [0.227885659, 0.915899128]
        # The environment is not AppWorld.
        note = searched["search"]["note"]
        searched["search"]["note"] = note.replace(
            "with AppWorld's leaderboard, or with any other", "with any"
        )
    return data
