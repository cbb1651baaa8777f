"""Todoist: postpone a project's overdue tasks, across its sections."""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any

from forkgym_envs.appworld.starter.grading import Changes, Check
from forkgym_envs.appworld.starter.rows import add
from forkgym_envs.appworld.starter.scenario import Problem, Scenario
from forkgym_envs.appworld.starter.stage import Stage
from forkgym_envs.appworld.starter.toolkit import every_page, log_in

PROJECTS = ("Kitchen Remodel", "Charity Run", "Moving House", "Spring Fair", "Studio Launch")
VERBS = ("Confirm", "Review", "Pay for", "Ask about", "Compare", "Chase")
THINGS = ("the permit", "the insurance", "the delivery", "the signs", "the van hire", "the paint")


def pose(stage: Stage) -> Problem:
    rng, name, days = stage.rng, stage.vary(PROJECTS), stage.vary((7, 10, 14, 21))
    today = stage.now.replace(hour=0)
    titles = stage.shuffled([f"{verb} {thing}" for verb in VERBS for thing in THINGS])
    routine = ("low", "medium")
    # Each is (days until it is due, priority, is completed).
    mix = [(-rng.randint(2, 25), rng.choice(routine), False) for _ in range(rng.randint(4, 6))]
    mix += [(-1, "low", False), (0, "medium", False)]
    mix += [(-rng.randint(1, 25), "high", False) for _ in range(2)]
    mix += [(-rng.randint(1, 25), rng.choice(routine), True) for _ in range(3)]
    mix += [(rng.randint(1, 25), rng.choice(routine), False) for _ in range(4)]
    unrelated = rng.choice([other for other in PROJECTS if other != name])
    dates = []
    for project_name in stage.shuffled((name, f"{name} Ideas", unrelated)):
        project = add_project(stage, project_name)
        sections = [None] + [
            add("todoist.Section", project_id=project, name=section, order_index=index)
            for index, section in enumerate(("Planning", "Errands"))
        ]
        tasks = mix if project_name == name else mix[:2] + mix[-1:]
        for index, (due_in, priority, completed) in enumerate(stage.shuffled(tasks)):
            due = today + timedelta(days=due_in)
            task = add(
                "todoist.Task",
                project_id=project,
                section_id=sections[index % len(sections)],
                order_index=index // len(sections),
                user_id=stage.me.id,
                title=titles.pop(),
                description="",
                due_date=due,
                priority=priority,
                is_completed=completed,
                created_at=stage.days_ago(30, 60),
            )
            if project_name == name and due < today and priority != "high" and not completed:
                dates.append([task, str(due.date() + timedelta(days=days))])
    return Problem(
        f'In my Todoist project "{name}", postpone each unfinished task that was due before today '
        f"by {days} days, counted from its present due date. Leave high-priority tasks alone.",
        given={"name": name, "days": days},
        expected={"dates": dates},
    )


def add_project(stage: Stage, name: str) -> int:
    mine = {"user_id": stage.me.id, "created_at": stage.days_ago(61, 90)}
    project = add("todoist.Project", name=name, **mine)
    add("todoist.ProjectCollaboratorLink", project_id=project, **mine)
    return project


def solve(apis: Any, name: str, days: int) -> None:
    todoist = log_in(apis, "todoist")
    projects = every_page(apis.todoist.show_projects, **todoist)
    project_id = next(found["project_id"] for found in projects if found["name"] == name)
    board = apis.todoist.show_tasks(project_id=project_id, is_completed=False, **todoist)
    in_sections = [task for section in board["sections"] for task in section["tasks"]]
    for task in board["no_section_tasks"] + in_sections:
        due = date.fromisoformat(task["due_date"][:10])
        if due < date.today() and task["priority"] != "high":
            later = str(due + timedelta(days=days))
            apis.todoist.update_task(task_id=task["task_id"], due_date=later, **todoist)
    apis.supervisor.complete_task()


def judge(changes: Changes, expected: dict[str, Any]) -> Iterator[Check]:
    dates = [[task, str(due)[:10]] for task, due in changes.updated("todoist.Task", "due_date")]
    yield Check(
        "exactly the right tasks are postponed",
        [task for task, _ in dates],
        [task for task, _ in expected["dates"]],
    )
    yield Check("they are due on the right days", dates, expected["dates"])


SCENARIO = Scenario(
    "overdue",
    difficulty=2,
    pose=pose,
    solve=solve,
    judge=judge,
    may_change=("todoist.Task.due_date",),
)
