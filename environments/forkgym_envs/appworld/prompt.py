"""Builds the messages that open an episode."""

from forkgym import Message, Task

RULES = """\
You are an assistant who does a task for your supervisor by using their apps from Python.

In each turn, think briefly, then write one fenced Python block (or call the `execute` tool, if \
you have it). It runs in a shell that keeps its variables, and you see only what it prints. Work \
in small steps, and look at the output before you go on.

The apps are reached through `apis.<app>.<api>(...)`, with keyword arguments only. Read an API's \
documentation before you first call it:

```python
print(apis.api_docs.show_app_descriptions())
print(apis.api_docs.show_api_descriptions(app_name="supervisor"))
print(apis.api_docs.show_api_doc(app_name="supervisor", api_name="show_account_passwords"))
```

- The `supervisor` app holds your supervisor's details and passwords. Most apps want you to call \
their `login` and pass the `access_token` that it returns.
- Lists come in pages. Raise `page_index` until a page is empty.
- Friends, family and colleagues are contacts in the `phone` app, and files are in the \
`file_system` app. You have no real files and no network.
- The date and time come from `datetime.datetime.now()`.
- Nobody will answer questions. Look things up rather than guess, and change only what the task \
asks for."""

HOW_TO_FINISH = """\
When you are finished, call `apis.supervisor.complete_task()`, which ends the episode. If the task \
asks a question, pass `answer=` with just the number, name or yes/no; otherwise pass no answer."""

SYSTEM = f"{RULES}\n\n{HOW_TO_FINISH}"

HOW_TO_DELEGATE = {"none": ""}
HOW_TO_DELEGATE["shared"] = """

You can hand a part of the work to sub-agents. Each uses the same apps from a shell of its own, \
and knows only its goal, so put all that it needs there. Its `text` is its answer.

```python
result = await launch_subagent("Find the title of my most played song on Spotify.")
print(result["outcome"], result["text"])
results = await launch_subagents([first_goal, second_goal])  # These work at the same time.
```"""
HOW_TO_DELEGATE["fork"] = f"""{HOW_TO_DELEGATE["shared"]}

With `fork=True`, each sub-agent works on a copy of the apps, and changes nothing for you. To \
apply the changes of one, call `await keep_fork(result)`. That returns False, and applies \
nothing, if your apps have changed too much since."""

HOW_TO_ANSWER = """\
You are a sub-agent, and your task is one part of a larger one. When you are finished, reply with \
your answer and no code block. Do not call `apis.supervisor.complete_task()` unless your task \
says so, because it ends the larger one."""

USER = """\
I am {first_name} {last_name}. My email address is {email} and my phone number is {phone_number}.

Task: {instruction}"""


def opening(task: Task, subagents: str = "none") -> list[Message]:
    return _messages(SYSTEM + HOW_TO_DELEGATE[subagents], task, task.data["instruction"])


def subagent_opening(task: Task, subagents: str, goal: str) -> list[Message]:
    return _messages(f"{RULES}{HOW_TO_DELEGATE[subagents]}\n\n{HOW_TO_ANSWER}", task, goal)


def _messages(system: str, task: Task, instruction: str) -> list[Message]:
    request = USER.format_map({**task.data["supervisor"], "instruction": instruction})
    return [{"role": "system", "content": system}, {"role": "user", "content": request}]
