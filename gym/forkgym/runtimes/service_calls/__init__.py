"""Answers the calls that environment code makes to the service, such as to ask a second model.

`forkgym.service_calls` holds the environment's end. Every runtime gives a call these guarantees:

- The handler's failure fails the episode, even if the environment swallows the exception.
- The time spent waiting counts against no limit, so the handler needs a deadline of its own.
- A replay gets the recorded replies, and the handler is not called again.
"""
